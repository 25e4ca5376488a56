// ROCm's libraries, found and loaded on first use. Its compiler needs no GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/target.h"

namespace isobit::codegen {

// What to give dlopen for ROCm's lib`name`, best first: a copy in this process or beside its HIP
// runtime, such as PyTorch's; the named installation's; the loader's; and /opt/rocm's.
std::vector<std::string> rocm_library_candidates(std::string_view name);

// Throws ErrorKind::Environment, with the places searched, if there is no hipRTC.
std::string hiprtc_version();

// An HSACO file for the target's architecture. `options` holds all the other flags. Throws
// ErrorKind::Environment if hipRTC is missing, or too old for the target.
std::string compile_hip(std::string_view source, const Target& target,
                        const std::vector<std::string>& options);

}  // namespace isobit::codegen
