# Build this against an installed isobit:
#   cmake --install build --prefix /opt/isobit
#   cmake -S examples/serving -B serving -DCMAKE_PREFIX_PATH=/opt/isobit && cmake --build serving
cmake_minimum_required(VERSION 3.20)
project(serving LANGUAGES CXX)

find_package(isobit 0.1 REQUIRED)
add_executable(serving serving.cpp)
target_link_libraries(serving PRIVATE isobit::isobit)
