# Installs the build, moves the installed tree, and there runs the command and examples/serving.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(scratch "${BUILD}/tests/package/scratch")
file(REMOVE_RECURSE "${scratch}")
run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${scratch}/installed")
file(RENAME "${scratch}/installed" "${scratch}/moved")

# Programs need only the versioned name. The plain one is for linkers.
file(GLOB_RECURSE link "${scratch}/moved/libisobit.so")
file(READ_SYMLINK "${link}" library)
if(NOT library STREQUAL "libisobit.so.0")
  message(FATAL_ERROR "libisobit.so leads to ${library}")
endif()
file(REMOVE "${link}")

run("${scratch}/moved/bin/isobit" list)
run("${CMAKE_COMMAND}" -S "${SOURCE}/examples/serving" -B "${scratch}/serving" -G "${GENERATOR}"
    "-DCMAKE_PREFIX_PATH=${scratch}/moved" "-DCMAKE_CXX_COMPILER=${COMPILER}")
run("${CMAKE_COMMAND}" --build "${scratch}/serving")
run("${scratch}/serving/serving")
file(REMOVE_RECURSE "${scratch}")
