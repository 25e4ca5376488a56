// Where NVIDIA's libraries and programs may be installed.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/shared_library.h"

namespace isobit::codegen {

struct CudaVersion {
  int major = 0;
  int minor = 0;

  friend auto operator<=>(CudaVersion, CudaVersion) = default;
};

// The CUDA version of this machine's driver, if it has one. Asking doesn't start the driver.
std::optional<CudaVersion> installed_driver_version();

// A driver loads the code of any compiler up to the end of its own major version.
constexpr bool runs_code_of(CudaVersion driver, CudaVersion compiler) {
  return compiler.major <= driver.major;
}

// lib`name` of CUDA 12 or later, whose function `name`Version tells its version. It is looked for
// in this process, in Python's wheels (under nvidia/`wheel` for CUDA 12), in the named toolkit, on
// the loader's path and in the usual toolkit. Of the copies whose code the driver runs, one that is
// in the process already wins, and then the newest. If there are none, the first is taken, since it
// can still compile for other machines.
std::optional<SharedLibrary> find_cuda_library(std::string_view name, std::string_view wheel);

// The copies of a toolkit's program, best first.
std::vector<std::string> program_candidates(std::string_view name);

}  // namespace isobit::codegen
