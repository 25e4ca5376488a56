# The library's exports, the C ABI from a C program, and the installed package from the example that
# uses it.

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME exports COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/check_exports.py"
                              "$<TARGET_FILE:isobit>")

foreach(name c_abi c_packing)
  add_executable(${name}_test ${name}.c)
  target_link_libraries(${name}_test PRIVATE isobit)
  set_target_properties(${name}_test PROPERTIES
    C_STANDARD 99 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
  add_test(NAME ${name} COMMAND ${name}_test)
endforeach()

add_test(NAME package COMMAND "${CMAKE_COMMAND}"
  "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DBUILD=${PROJECT_BINARY_DIR}"
  "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DGENERATOR=${CMAKE_GENERATOR}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/install_and_use.cmake")
set_tests_properties(c_abi c_packing package PROPERTIES
  ENVIRONMENT "ISOBIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
# A sanitized library loads only into a sanitized program.
if(ISOBIT_SANITIZE)
  set_tests_properties(package PROPERTIES DISABLED ON)
endif()
