// The functions that are operations of the core IR, and the names of the reductions.
#pragma once

#include <algorithm>
#include <string_view>

#include "language/ir.h"

namespace isobit::language {

struct Builtin {
  std::string_view name;
  Op op;
  size_t arity;
};

inline constexpr Builtin kBuiltins[] = {{"abs", Op::Abs, 1},   {"bits", Op::Bits, 1},
                                        {"fma", Op::Fma, 3},   {"from_bits", Op::FromBits, 1},
                                        {"max", Op::Max, 2},   {"min", Op::Min, 2},
                                        {"sqrt", Op::Sqrt, 1}, {"exp2_bf16", Op::Exp2, 1}};

constexpr const Builtin* find_builtin(std::string_view name) {
  for (const Builtin& builtin : kBuiltins) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

// `max` and `min` are reductions too, where a variable follows.
inline constexpr std::string_view kReductions[] = {"sum", "fold", "dot", "top"};

constexpr bool names_reduction(std::string_view name) {
  return std::ranges::count(kReductions, name) > 0;
}

}  // namespace isobit::language
