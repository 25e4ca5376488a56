// Links an AMDGPU object into the shared object that HIP loads, with lld, in this process.
#pragma once

#include <string>
#include <string_view>

namespace isobit::codegen::map {

// lld resets LLVM's options and registers targets, so no other thread may be inside LLVM meanwhile.
std::string link_hsaco(std::string_view object);

}  // namespace isobit::codegen::map
