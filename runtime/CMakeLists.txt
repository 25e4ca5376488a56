isobit_embed(isobit_runtime shipped_tables ../tuner/tables/*.jsonl)

# The compiler's own identity, for cache keys. It has a target to itself, so that a change to the
# compiler rebuilds one tiny file.
file(GLOB_RECURSE compiler_sources CONFIGURE_DEPENDS
     ../language/* ../codegen/* ../templates/* ../support/target.*)
set(script "${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake")
set(source "${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp")
add_custom_command(
  OUTPUT "${source}" DEPENDS ${compiler_sources} "${script}" VERBATIM
  COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${compiler_sources}" "-DVERSION=${PROJECT_VERSION}"
          "-DOUTPUT=${source}" -P "${script}")
add_library(isobit_build_id OBJECT "${source}")
set_property(GLOBAL APPEND PROPERTY ISOBIT_LAYERS isobit_build_id)
