// The prelude's functions in float64, from their textbook definitions.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "isobit/dtype.h"

namespace isobit::formulas {

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }
inline double gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }

// x (1 + tanh u) / 2, in a form that doesn't cancel.
inline double gelu_tanh(double x) {
  const double u = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return x * (u > 0 ? 1 + std::tanh(u) : std::exp(u) / std::cosh(std::max(u, -700.0))) / 2;
}

inline double swigluoai(double gate, double up) {
  const double g = std::min(gate, 7.0);
  return g * sigmoid(1.702 * g) * (std::clamp(up, -7.0, 7.0) + 1);
}

// The spacing of a float dtype's values around `value`.
inline double ulp(double value, DType dtype) {
  const int fraction_bits = dtype == DType::F32 ? 23 : dtype == DType::F16 ? 10 : 7;
  const int least_exponent = dtype == DType::F16 ? -14 : -126;
  return std::ldexp(1.0, std::clamp(std::ilogb(value), least_exponent, 127) - fraction_bits);
}

}  // namespace isobit::formulas
