// NVIDIA's compilers, found and loaded on first use. None of them needs a GPU.
#pragma once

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

// Compiles for the target's architecture. `options` holds all the other flags.
NvrtcOutput compile_cuda(std::string_view source, const Target& target,
                         const std::vector<std::string>& options);

}  // namespace isobit::codegen
