target_link_libraries(isobit_codegen PRIVATE isobit_llvm_headers)

# These are compiled alone. The first has the private names of the other main loops, the second
# defines macros with the names of LLVM's targets, and the third includes MLIR.
set_source_files_properties(dot/mma_route.cpp map/hsaco.cpp map/mlir_module.cpp
                            TARGET_DIRECTORY isobit_codegen PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
