// Exact scaling and rounding of doubles by powers of two, for the models of the matrix units.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace isobit::reference {

// Lower than the exponent of any product, yet well within a double's range.
inline constexpr int kBelowAllExponents = -300;

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// floor(log2 |value|), or -1023 for zero.
constexpr int exponent_of(double value) {
  return static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7ff) - 1023;
}

// Both round to a multiple of 2^quantum.
inline double truncate(double value, int quantum) {
  return std::trunc(value * power_of_two(-quantum)) * power_of_two(quantum);
}

inline double round_down(double value, int quantum) {
  return std::floor(value * power_of_two(-quantum)) * power_of_two(quantum);
}

}  // namespace isobit::reference
