# One GoogleTest program for each folder here that holds *_test.cpp files: build/tests/NAME_test.
# Every program links to libisobit_internal.so, and to the helpers in common/ and emulator/.

find_package(GTest REQUIRED)
find_package(Boost REQUIRED)
find_library(ISOBIT_BOOST_CONTEXT libboost_context.a REQUIRED)

file(GLOB helpers CONFIGURE_DEPENDS common/*.cpp emulator/*.cpp)
list(FILTER helpers EXCLUDE REGEX "_test\\.cpp$")
add_library(isobit_testing STATIC ${helpers})
list(FILTER helpers INCLUDE REGEX /common/[^/]*$)
isobit_unite(isobit_testing ${helpers})
target_include_directories(isobit_testing PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(isobit_testing PUBLIC
  isobit_internal isobit_fmt GTest::gmock nlohmann_json::nlohmann_json Boost::boost
  ${ISOBIT_BOOST_CONTEXT})

# Optimising GoogleTest's macros takes far longer than running them. The helpers above, which do the
# heavy work, stay optimised. Under sanitizers the tests are slow enough already.
if(NOT ISOBIT_SANITIZE)
  add_compile_options(-O0)
endif()

# The tests' own names repeat from file to file, so they share a precompiled header instead.
if(ISOBIT_UNITY)
  add_compile_options(-fPIC "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(isobit_test_headers OBJECT "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
  target_link_libraries(isobit_test_headers PRIVATE isobit_fmt GTest::gmock)
  target_precompile_headers(isobit_test_headers PRIVATE <filesystem> <random> <fmt/format.h>
                            <gmock/gmock.h>)
  # It holds the paths of this checkout, so ccache must not hand it to another.
  set_target_properties(isobit_test_headers PROPERTIES CXX_COMPILER_LAUNCHER "")
endif()

file(GLOB folders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*_test.cpp")
  if(sources)
    add_executable(${folder}_test ${sources})
    target_link_libraries(${folder}_test PRIVATE isobit_testing GTest::gmock_main)
    if(ISOBIT_UNITY)
      target_precompile_headers(${folder}_test REUSE_FROM isobit_test_headers)
    endif()
    add_test(NAME ${folder} COMMAND ${folder}_test WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  endif()
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  endif()
endforeach()
