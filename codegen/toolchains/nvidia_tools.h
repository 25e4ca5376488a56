// NVIDIA's compilers, found and loaded on first use. None of them needs a GPU.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/target.h"

namespace isobit::codegen {

struct NvrtcOutput {
  std::string ptx;
  std::string cubin;
  std::string log;
};

// "13.0". Throws ErrorKind::Environment, with the places searched, if there is no NVRTC.
std::string nvrtc_version();
// The same, but it also throws if this machine has a driver that can't load that NVRTC's code.
std::string usable_nvrtc_version();

// Compiles for the target's architecture. `options` holds all the other flags. The log has ptxas'
// warnings, and its report of registers and spills.
NvrtcOutput compile_cuda(std::string_view source, const Target& target,
                         const std::vector<std::string>& options);

// The name of what assemble_ptx() uses: nvJitLink, or else ptxas. Throws ErrorKind::Environment if
// there is neither.
std::string ptx_assembler();

// A cubin made without a driver, or nothing if there is no assembler.
std::optional<std::string> assemble_ptx(std::string_view ptx, const Target& target);

// A cubin from the ptxas at the path `program`.
std::string run_ptxas(const std::string& program, std::string_view ptx, const Target& target);

}  // namespace isobit::codegen
