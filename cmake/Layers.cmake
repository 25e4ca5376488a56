# Each source folder is a layer: a target that sees the headers of the layers it uses and no others.

# isobit_layer(NAME [USES layer...]) compiles every .cpp under NAME/ into the target isobit_NAME.
# A CMakeLists.txt in the folder may add to that target.
function(isobit_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" USES)
  list(TRANSFORM arg_USES REPLACE "(.+)" "isobit_\\1_headers")

  # An include root that holds this folder alone.
  set(root "${PROJECT_BINARY_DIR}/layers/${name}")
  file(MAKE_DIRECTORY "${root}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${name}" "${root}/${name}" SYMBOLIC)
  add_library(isobit_${name}_headers INTERFACE)
  target_include_directories(isobit_${name}_headers INTERFACE
                             "${root}" "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(isobit_${name}_headers INTERFACE ${arg_USES} isobit_fmt)

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${name}/*.cpp")
  if(NOT sources)
    return()
  endif()
  add_library(isobit_${name} OBJECT ${sources})
  isobit_unite(isobit_${name} ${sources})
  target_link_libraries(isobit_${name} PRIVATE
                        isobit_${name}_headers nlohmann_json::nlohmann_json)
  target_compile_options(isobit_${name} PRIVATE -ffunction-sections -fdata-sections)
  set_property(GLOBAL APPEND PROPERTY ISOBIT_LAYERS isobit_${name})
  if(EXISTS "${PROJECT_SOURCE_DIR}/${name}/CMakeLists.txt")
    add_subdirectory(${name} "parts/${name}")
  endif()
endfunction()
