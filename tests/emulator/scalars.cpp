// The conversions that a GPU has instructions for.
#include <bit>
#include <cmath>
#include <cstdint>

#include "support/float16.h"
#include "tests/emulator/calls.h"

float emulate_widen_f16(unsigned short bits) { return isobit::f16_to_float(bits); }

unsigned short emulate_narrow(float value, bool bf16) {
  return bf16 ? isobit::float_to_bf16(value) : isobit::float_to_f16(value);
}

// As wrong as the hardware may be: 2 ulps, up or down with the argument. Whole powers are exact.
float emulate_exp2(float x) {
  if (x < -126) return 0;
  const auto power = static_cast<float>(std::exp2(static_cast<double>(x)));
  if (!std::isfinite(power) || x == std::floor(x)) return power;
  const auto bits = std::bit_cast<uint32_t>(power);
  return std::bit_cast<float>(bits % 2 == 0 ? bits + 2 : bits - 2);
}
