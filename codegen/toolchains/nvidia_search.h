// Where NVIDIA's libraries and programs may be installed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace isobit::codegen {

// What to give dlopen for lib`name`, best first: a copy in this process, a Python wheel's (under
// nvidia/`wheel` for CUDA 12), the named toolkit's, the loader's, and the usual toolkit's.
std::vector<std::string> library_candidates(std::string_view name, std::string_view wheel);

// The copies of a toolkit's program, best first.
std::vector<std::string> program_candidates(std::string_view name);

}  // namespace isobit::codegen
