# ISOBIT_SANITIZE=address: everything under AddressSanitizer and UndefinedBehaviorSanitizer, and the
# layers that parse files with the coverage that guides libFuzzer. ISOBIT_SANITIZE=thread: everything
# under ThreadSanitizer. Any finding ends the process.

if(ISOBIT_SANITIZE STREQUAL address)
  set(sanitizers address,undefined)
  add_compile_options(-fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  # So that Python, which must preload the runtime, can start our programs.
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libclang_rt.asan-x86_64.so
                  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(GET runtime PARENT_PATH runtime_folder)
  add_link_options(-shared-libsan "LINKER:-rpath,${runtime_folder}")
elseif(ISOBIT_SANITIZE STREQUAL thread)
  set(sanitizers thread)
elseif(ISOBIT_SANITIZE)
  message(FATAL_ERROR "ISOBIT_SANITIZE is ${ISOBIT_SANITIZE}; set it to address or thread")
endif()
if(ISOBIT_SANITIZE)
  add_compile_options(-fsanitize=${sanitizers} -O1 -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${sanitizers})
endif()

# Finishes the set-up, once the library's targets exist.
function(isobit_sanitize_library)
  if(ISOBIT_SANITIZE)
    # The sanitizers look for their defaults in the program, not in its libraries.
    foreach(library isobit isobit_internal)
      target_sources(${library} INTERFACE
                     "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cmake/sanitizer_defaults.cpp>")
    endforeach()
  endif()
  if(ISOBIT_SANITIZE STREQUAL address)
    foreach(layer support language cache tuner dashboard)
      target_compile_options(isobit_${layer} PRIVATE -fsanitize=fuzzer-no-link)
    endforeach()
    # It calls compiled kernels. UBSan would look for a type in front of each, on an unmapped page.
    set_source_files_properties(runtime/devices/host_device.cpp
                                PROPERTIES COMPILE_OPTIONS -fno-sanitize=function)
  endif()
endfunction()
