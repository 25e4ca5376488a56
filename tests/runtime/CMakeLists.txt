target_sources(runtime_test PRIVATE rig.cpp)
add_dependencies(runtime_test isobit_cli)
target_compile_definitions(runtime_test PRIVATE ISOBIT_COMMAND="$<TARGET_FILE:isobit_cli>")
