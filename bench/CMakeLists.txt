find_package(benchmark REQUIRED)
add_executable(runtime_bench runtime.cpp)
target_link_libraries(runtime_bench PRIVATE isobit_testing benchmark::benchmark)
