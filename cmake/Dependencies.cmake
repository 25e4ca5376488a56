# Third-party libraries other than LLVM. All of them end up inside libisobit.so.

find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(fmt 9 REQUIRED)
find_path(ISOBIT_XXHASH_INCLUDE xxhash.h REQUIRED)

# Distributions ship fmt as a shared library. Its headers hold all of it, so build it once here.
add_library(isobit_fmt STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt.cpp")
get_target_property(fmt_headers fmt::fmt-header-only INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(isobit_fmt SYSTEM PUBLIC ${fmt_headers})
