// The headers under templates/device, which the vendors' compilers include by name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/function_ref.h"

namespace isobit::codegen {

// As NVRTC and hipRTC take them.
struct DeviceHeaders {
  std::vector<const char*> names;  // Such as "atoms/mma.cuh".
  std::vector<const char*> texts;
};

DeviceHeaders device_headers();
std::string device_header(std::string_view name);

// The source with each header in the place of its first #include, so that it compiles by itself.
std::string with_headers(std::string_view source,
                         FunctionRef<std::string(std::string_view name)> read_header);

}  // namespace isobit::codegen
