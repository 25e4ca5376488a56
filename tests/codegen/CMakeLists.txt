if(ISOBIT_SANITIZE)
  # It calls compiled kernels, as runtime/devices/host_device.cpp does.
  set_source_files_properties(map_schedules_test.cpp TARGET_DIRECTORY codegen_test
                              PROPERTIES COMPILE_OPTIONS -fno-sanitize=function)
endif()
