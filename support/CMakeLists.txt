# files.cpp converts UTF-16 with LLVM.
set_source_files_properties(files.cpp TARGET_DIRECTORY isobit_support
                            PROPERTIES COMPILE_OPTIONS "-isystem${llvm_headers}")
