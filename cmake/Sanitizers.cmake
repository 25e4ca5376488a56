# ISOBIT_SANITIZE: everything under AddressSanitizer and UndefinedBehaviorSanitizer, and the layers
# that parse files with the coverage that guides libFuzzer. Any finding ends the process.

if(ISOBIT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -gline-tables-only
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

# Finishes the set-up, once the library's targets exist.
function(isobit_sanitize_library)
  foreach(layer support language cache tuner dashboard)
    target_compile_options(isobit_${layer} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
  # It calls compiled kernels. UBSan would look for a type in front of each, on an unmapped page.
  set_source_files_properties(runtime/host_device.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=function)
  # The sanitizers look for their defaults in the program, not in its libraries.
  target_sources(isobit INTERFACE
                 "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cmake/sanitizer_defaults.cpp>")
endfunction()
