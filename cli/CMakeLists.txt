file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(sources)
  find_package(CLI11 2.1 REQUIRED)
  add_executable(isobit_cli ${sources})
  target_link_libraries(isobit_cli PRIVATE isobit isobit_fmt CLI11::CLI11)
  set_target_properties(isobit_cli PROPERTIES
    OUTPUT_NAME isobit RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endif()
