// Prints the members of Product that computed weights have in place of weights().
#pragma once

#include <string>

#include "codegen/dot/gemm.h"
#include "codegen/dot/printer.h"

namespace isobit::codegen::dot {

// weight_pair(line, run, k, codes) gives the weights k and k + 1 of a line, where `run` is k
// rounded down to 16 and `codes` is what the decoder made of them. It is safe for any arguments.
// stream(number, dot, group, column) is the address of a line, or null for one of zeros, and
// stream_step(number, dot) the bytes to the next column's. Packed bf16 has escape(line, slot,
// word).
std::string formula_members(const Gemm& gemm, ArgumentList& arguments);

// Roughly how many instructions make one weight.
double formula_cost(const Gemm& gemm);

}  // namespace isobit::codegen::dot
