# Templates are compiled while a test runs, and find the functions of calls.h in its program.
target_link_options(isobit_testing INTERFACE
  "LINKER:--undefined-glob=emulate_*,--export-dynamic-symbol=emulate_*")

if(ISOBIT_SANITIZE)
  # It calls compiled kernels, as runtime/devices/host_device.cpp does.
  set_source_files_properties(cluster.cpp TARGET_DIRECTORY isobit_testing
                              PROPERTIES COMPILE_OPTIONS -fno-sanitize=function)
  # A fiber's frames never return, so their red zones would stay on the stack for its next user.
  target_compile_options(isobit_testing PRIVATE "SHELL:-mllvm -asan-stack=0")
endif()
