// Compiles an input of a kernel in, for a caller that has a number and no tensor.
#pragma once

#include <string>
#include <string_view>

namespace isobit {

// The text of one kernel, followed by a declaration that gives an input this value at every index.
// A type parameter that nothing else uses goes with the input. Throws if the text doesn't parse,
// holds several kernels, or has no such input.
std::string with_constant(std::string_view source, std::string_view input, float value);

}  // namespace isobit
