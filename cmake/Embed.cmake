# Files built into the library, so that it needs nothing beside it at run time.

# isobit_embed(TARGET NAME GLOB...) adds to TARGET a definition of
#   const std::map<std::string_view, std::string_view>& isobit::embedded::NAME();
# which maps each file's path, relative to the current folder, to its bytes.
function(isobit_embed target name)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${ARGN})
  set(entries "")
  foreach(file IN LISTS files)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
    file(READ "${file}" hex HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
    string(APPEND entries "      {\"${file}\"sv, \"${escaped}\"sv},\n")
  endforeach()
  set(source "${PROJECT_BINARY_DIR}/embedded/${name}.cpp")
  configure_file("${PROJECT_SOURCE_DIR}/cmake/embedded.cpp.in" "${source}" @ONLY)
  target_sources(${target} PRIVATE "${source}")
endfunction()
