# LLVM, MLIR and lld as static archives. Their own CMake targets pull in the shared libLLVM, which
# would clash with the copies that Triton and hipRTC bring into the same process.

find_program(ISOBIT_LLVM_CONFIG NAMES llvm-config-22 REQUIRED)

function(llvm_config result)
  execute_process(COMMAND "${ISOBIT_LLVM_CONFIG}" ${ARGN} OUTPUT_VARIABLE text
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(text UNIX_COMMAND "${text}")
  set(${result} ${text} PARENT_SCOPE)
endfunction()

llvm_config(llvm_headers --includedir)
llvm_config(llvm_libdir --libdir)
llvm_config(llvm_bindir --bindir)
llvm_config(llvm_archives --link-static --libfiles
            nvptx amdgpu x86 orcjit passes lto option frontendopenmp dtlto)
file(GLOB mlir_archives "${llvm_libdir}/libMLIR*.a")
find_library(ISOBIT_ZLIB libz.a REQUIRED)
find_library(ISOBIT_ZSTD libzstd.a REQUIRED)

add_library(isobit_llvm_headers INTERFACE)
target_include_directories(isobit_llvm_headers SYSTEM INTERFACE "${llvm_headers}")

add_library(isobit_llvm INTERFACE)
target_link_libraries(isobit_llvm INTERFACE
  ${mlir_archives} "${llvm_libdir}/liblldELF.a" "${llvm_libdir}/liblldCommon.a" ${llvm_archives}
  "${ISOBIT_ZLIB}" "${ISOBIT_ZSTD}")

# lld resolves archives in any order, and links these in seconds.
add_link_options("-B${llvm_bindir}" -fuse-ld=lld)
