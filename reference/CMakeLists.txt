# The interpreter's loops over lanes are written for the vectoriser, in every build type.
set_source_files_properties(dot.cpp matrix_unit.cpp memory.cpp operations.cpp
                            TARGET_DIRECTORY isobit_reference
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")
