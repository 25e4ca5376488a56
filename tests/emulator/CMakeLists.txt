# Templates are compiled while a test runs, and find the functions of calls.h in its program.
target_link_options(isobit_testing INTERFACE
  "LINKER:--undefined-glob=emulate_*,--export-dynamic-symbol=emulate_*")
