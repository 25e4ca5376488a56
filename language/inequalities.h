// Systems of linear inequalities over the integers, refuted by Fourier-Motzkin elimination.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace isobit::language {

// constant + the sum of coefficient * unknown
struct Affine {
  std::map<int, int64_t> coefficients;  // By unknown; none is zero.
  int64_t constant = 0;
};

// a * x + b * y, unless that overflows.
std::optional<Affine> combine(int64_t a, const Affine& x, int64_t b, const Affine& y);

// True only if no integers make all the forms non-negative. It takes its work out of `budget`, and
// gives up with false when that runs out.
bool is_infeasible(const std::vector<Affine>& forms, int64_t& budget);

}  // namespace isobit::language
