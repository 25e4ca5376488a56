find_package(CLI11 2.1 REQUIRED)

# The command is a client of the public API. It has its own copy of these files of support/, so only
# a file that keeps no state belongs here.
set(helpers "environment|error|files|formats|json|text")
add_library(isobit_cli_helpers STATIC
            "$<FILTER:$<TARGET_OBJECTS:isobit_support>,INCLUDE,/(${helpers})\\.cpp\\.o$>")
set_target_properties(isobit_cli_helpers PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(isobit_cli_helpers INTERFACE isobit_support_headers isobit_llvm)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(isobit_cli ${sources})
target_link_libraries(isobit_cli PRIVATE
  isobit isobit_cli_helpers isobit_system CLI11::CLI11 nlohmann_json::nlohmann_json)
target_link_options(isobit_cli PRIVATE LINKER:--gc-sections)
set_target_properties(isobit_cli PROPERTIES
  OUTPUT_NAME isobit RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Parsing a command line takes no time, and optimising CLI11 takes long.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
