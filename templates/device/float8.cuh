// Conversions of the 8-bit floats. A code travels as a byte, and two of them as a u16, low first.
#pragma once

#include "scalar.cuh"

// What a matrix instruction for 16-bit floats is given: codes widen to f16 on their way.
DEVICE constexpr Format widened(Format format) {
  return format == Format::BF16 ? format : Format::F16;
}

// Two codes as two f16, exactly.
template <Format kFormat>
DEVICE u32 widen_codes(u16 codes) {
#ifdef CONVERTS_E4M3
  if constexpr (kFormat == Format::E4M3) return e4m3_pair_to_f16(codes);
#endif
  // In f16's fields a code is too small by the difference of the biases, subnormal or not.
  const u32 spread = (codes & 0xffu) << 8 | (codes & 0xff00u) << 16;
  const u32 signs = spread & 0x80008000;
  const u32 fields = (spread & 0x7f007f00) >> 1;
  if constexpr (kFormat == Format::E4M3) {
    const u32 nans = (fields + 0x00800080) & 0x40004000;  // Only the largest field carries.
    return multiply_f16_pairs(signs | fields | nans, 0x5c005c00);  // 2^8
  } else {
    const u32 nans = signs & ~(fields + 0x7fff7fff);  // A sign on a zero.
    return multiply_f16_pairs(signs | fields | (nans - (nans >> 6)), 0x58005800);  // 2^7
  }
}

// To nearest, ties to even, and no further than the largest finite value.
template <Format kFormat>
DEVICE u32 round_to_code(float value) {
  constexpr bool kFnuz = kFormat == Format::E4M3Fnuz;
  constexpr u32 kBias = kFnuz ? 8 : 7;
  if (value != value) return kFnuz ? 0x80 : 0x7f;
  const float size = minimum(magnitude(value), kFnuz ? 240.0f : 448.0f);
  const u32 bits = bits_of(size);
  // An ulp of this is the spacing of the subnormals, so the addition does their rounding.
  constexpr u32 kRounder = (127 + 21 - kBias) << 23;
  const u32 subnormal = bits_of(size + float_of(kRounder)) - kRounder;
  const u32 normal = (bits - ((127 - kBias) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const u32 code = bits < (128 - kBias) << 23 ? subnormal : normal;
  return kFnuz && code == 0 ? 0 : code | (bits_of(value) >> 24 & 0x80);
}

template <Format kFormat>
DEVICE u16 round_codes(float low, float high) {
#ifdef CONVERTS_E4M3
  if constexpr (kFormat == Format::E4M3) return round_e4m3_pair(low, high);
#endif
  return round_to_code<kFormat>(low) | round_to_code<kFormat>(high) << 8;
}

DEVICE float widen_e4m3(u8 code) { return widen_f16(widen_codes<Format::E4M3>(code)); }
DEVICE float widen_e4m3fnuz(u8 code) { return widen_f16(widen_codes<Format::E4M3Fnuz>(code)); }
DEVICE u8 narrow_e4m3(float value) { return round_codes<Format::E4M3>(value, 0); }
DEVICE u8 narrow_e4m3fnuz(float value) { return round_codes<Format::E4M3Fnuz>(value, 0); }
