find_package(CLI11 2.1 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(isobit_cli ${sources})
isobit_unite(isobit_cli ${sources})
target_link_libraries(isobit_cli PRIVATE
  isobit isobit_stateless_support isobit_system CLI11::CLI11 nlohmann_json::nlohmann_json)
target_link_options(isobit_cli PRIVATE LINKER:--gc-sections)
set_target_properties(isobit_cli PROPERTIES
  OUTPUT_NAME isobit RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Parsing a command line takes no time, and optimising CLI11 takes long.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
