// Arithmetic on two 16-bit floats in one word, the first in the low half. NVIDIA only.
#pragma once

#include "intrinsics/cuda.cuh"
#include "scalar.cuh"

constexpr u32 kBothHalves = 0x00010001;

template <Format kFormat>
constexpr u32 kOnes = (kFormat == Format::BF16 ? 0x3f80 : 0x3c00) * kBothHalves;
constexpr u32 kSigns = 0x8000 * kBothHalves;

// The format must hold the value exactly.
template <Format kFormat>
DEVICE u32 twice(float value) {
  if constexpr (kFormat == Format::BF16) return high_half_twice(bits_of(value));
  return round_pair<kFormat>(value, value);
}

// Adding -0 changes nothing, not even the sign of a zero.
template <Format kFormat>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  return fused_pairs<kFormat>(a, b, kSigns);
}

template <Format kFormat>
DEVICE u32 add_pairs(u32 a, u32 b) {
  return fused_pairs<kFormat>(b, kOnes<kFormat>, a);
}

template <Format kFormat>
DEVICE u32 subtract_pairs(u32 a, u32 b) {
  return fused_pairs<kFormat>(b, kOnes<kFormat> | kSigns, a);
}
