find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME kills COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/kill_commands.py"
                            "$<TARGET_FILE:isobit_cli>" --kills 10)
