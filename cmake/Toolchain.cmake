# Defaults for a build that names no compiler, such as pip's. Include it before project().

find_program(ISOBIT_CLANG clang-22)
find_program(ISOBIT_CLANGXX clang++-22)
# scikit-build-core sets CXX by itself, to the compiler that built Python.
if(ISOBIT_CLANGXX AND NOT CMAKE_CXX_COMPILER AND (SKBUILD OR NOT DEFINED ENV{CXX}))
  set(CMAKE_C_COMPILER "${ISOBIT_CLANG}")
  set(CMAKE_CXX_COMPILER "${ISOBIT_CLANGXX}")
endif()

# With paths relative to the checkout, every clone shares ccache's entries.
find_program(ISOBIT_CCACHE ccache)
if(ISOBIT_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env "CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR}" CCACHE_SLOPPINESS=pch_defines,time_macros
      "${ISOBIT_CCACHE}")
endif()
