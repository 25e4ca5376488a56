# Templates are compiled while a test runs, and find the functions of calls.h in its program.
target_link_options(isobit_testing INTERFACE
  "LINKER:--undefined-glob=emulate_*,--export-dynamic-symbol=emulate_*")

# A fiber's frames never return, so their red zones would stay on the stack for its next user.
if(ISOBIT_SANITIZE)
  target_compile_options(isobit_testing PRIVATE "SHELL:-mllvm -asan-stack=0")
endif()
