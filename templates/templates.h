// The text that is built into the library: the prelude, the shipped kernels and the device code.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace isobit::templates {

// A file by its path under templates/, such as "prelude.kern". It must exist.
std::string_view file(std::string_view path);
// The paths that start so, such as with "device/".
std::vector<std::string_view> paths_under(std::string_view folder);

// A shipped kernel NAME is the file kernels/NAME.kern.
std::vector<std::string_view> kernel_names();
std::optional<std::string_view> kernel_source(std::string_view name);

// A file of functions that a source may import as NAME is functions/NAME.kern.
std::vector<std::string_view> functions_names();
std::optional<std::string_view> functions_source(std::string_view name);

}  // namespace isobit::templates
