// Sets the options that a kernel's text declares. docs/language.md describes them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace isobit {

// A string holds one word of kernel text: a name such as "gelu" or "bf16", or a literal such as
// "7.0" or "true". A double is rounded to f32. A list of names splits an axis.
using OptionValue = std::variant<bool, int64_t, double, std::string, std::vector<std::string>>;

// By the name of an option or of a tensor. A tensor takes a dtype, a number that is compiled in
// for all its elements, or, if it is optional, whether it is given.
using Options = std::map<std::string, OptionValue>;

// The text, followed by a declaration that sets these options of one of its kernels. `name` picks
// one of several. Throws ErrorKind::Argument for an option or a value that the kernel doesn't take.
std::string with_options(std::string_view source, const Options& options,
                         std::string_view name = {});

}  // namespace isobit
