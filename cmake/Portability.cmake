# isobit_system is what the library, the command and the Python extension link against, so that they
# load on systems older than the one that builds them. It changes no object file.
#
# By default that is the builder's own C and C++ runtime. ISOBIT_OLDEST_SYSTEM names a folder with
# older ones, as install_oldest_system in scripts/setup.sh makes it.

set(ISOBIT_OLDEST_SYSTEM "" CACHE PATH "A conda prefix with glibc 2.28 and GCC 7's C++ runtime")

add_library(isobit_system STATIC "${CMAKE_CURRENT_LIST_DIR}/portability/glibc_2_36.cpp")
if(NOT ISOBIT_OLDEST_SYSTEM)
  return()
endif()

target_sources(isobit_system PRIVATE "${CMAKE_CURRENT_LIST_DIR}/portability/glibc_2_33.cpp")
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libstdc++.a
                OUTPUT_VARIABLE archive OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET archive PARENT_PATH gcc_folder)
target_link_options(isobit_system INTERFACE
  "--sysroot=${ISOBIT_OLDEST_SYSTEM}/x86_64-conda-linux-gnu/sysroot"
  "--gcc-install-dir=${gcc_folder}" "-L${ISOBIT_OLDEST_SYSTEM}/lib" -nostdlib++
  LINKER:--exclude-libs=ALL)
# The shared C++ runtime comes first, so that a process keeps one locale and one record of
# exceptions. Only what it lacks, such as std::filesystem, is copied from the archive, and hidden.
# That brings a std::terminate of its own, which doesn't call a handler that the program has set.
target_link_libraries(isobit_system INTERFACE -l:libstdc++.so.6 "${archive}" -lpthread -ldl -lrt)
