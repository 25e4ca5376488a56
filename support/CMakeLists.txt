# files.cpp converts UTF-16 with LLVM.
target_link_libraries(isobit_support PRIVATE isobit_llvm_headers)

# The command is a client of the public API, and has its own copy of these files. Only a file that
# keeps no state belongs here.
set(stateless environment.cpp error.cpp files.cpp formats.cpp json.cpp text.cpp)
set_source_files_properties(${stateless} TARGET_DIRECTORY isobit_support
                            PROPERTIES UNITY_GROUP stateless)
list(JOIN stateless "|" names)
add_library(isobit_stateless_support STATIC
            "$<FILTER:$<TARGET_OBJECTS:isobit_support>,INCLUDE,/(${names}|unity_stateless[^/]*).o$>")
set_target_properties(isobit_stateless_support PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(isobit_stateless_support INTERFACE isobit_support_headers isobit_llvm)
