cmake_minimum_required(VERSION 3.25)
include(cmake/Toolchain.cmake)
project(isobit VERSION 0.1.0 LANGUAGES C CXX)

option(ISOBIT_TESTS "Build the tests and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(ISOBIT_PYTHON "Build the Python package" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# A fused multiply-add that the source didn't ask for would change the reference's bits.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare
                    -ffp-contract=off -fno-semantic-interposition)
# libstdc++ 12's stable_sort calls a function that it deprecates itself.
add_compile_options(-Wno-deprecated-declarations)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Llvm.cmake)
include(cmake/Layers.cmake)
include(cmake/Embed.cmake)

isobit_layer(support)
isobit_layer(language USES support)
isobit_layer(reference USES language)
isobit_layer(templates)
isobit_layer(codegen USES language templates)
isobit_layer(cache USES support)
isobit_layer(runtime USES codegen cache)
isobit_layer(tuner USES runtime reference)
isobit_layer(dashboard USES support)
isobit_library()

add_subdirectory(cli)
include(cmake/Install.cmake)
if(ISOBIT_PYTHON)
  add_subdirectory(python)
endif()
if(ISOBIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
