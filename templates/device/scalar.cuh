// The core IR's scalar operations that C++ lacks or defines otherwise, over the named intrinsics.
#pragma once

#include "intrinsics.cuh"

DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
DEVICE constexpr int minimum(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int maximum(int a, int b) { return a < b ? b : a; }
DEVICE constexpr i64 minimum(i64 a, i64 b) { return a < b ? a : b; }
DEVICE constexpr i64 maximum(i64 a, i64 b) { return a < b ? b : a; }

DEVICE bool within(i64 index, i64 extent) { return u64(index) < u64(extent); }

DEVICE i64 negate(i64 value) { return i64(0 - u64(value)); }
DEVICE float negate(float value) { return -value; }
DEVICE i64 magnitude(i64 value) { return value < 0 ? negate(value) : value; }
DEVICE float magnitude(float value) { return float_of(bits_of(value) & 0x7fffffff); }

DEVICE i64 floor_divide(i64 a, i64 b) {
  if (b == 0) return 0;
  if (b == -1) return negate(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

DEVICE i64 floor_remainder(i64 a, i64 b) {
  if (b == 0 || b == -1) return 0;
  const i64 rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

DEVICE i64 saturate_to_int(float value) {
  constexpr i64 kMost = 0x7fffffffffffffff;
  if (value != value) return 0;
  if (value >= 0x1p63f) return kMost;
  return value <= -0x1p63f ? -kMost - 1 : i64(value);
}

DEVICE i64 canonical_bits(float value) { return value != value ? 0x7fc00000u : bits_of(value); }

DEVICE float widen_bf16(u16 bits) { return float_of(u32(bits) << 16); }
DEVICE u16 narrow_f16(float value) { return u16(round_pair<Format::F16>(value, 0)); }
DEVICE u16 narrow_bf16(float value) { return u16(round_pair<Format::BF16>(value, 0)); }

// 2^x for x rounded to a multiple of 2^-10. No such power is within 22 ulps of a tie between two
// bf16s, so rounding this to one hides the hardware's error.
DEVICE float exp2_on_grid(float x) { return approximate_exp2((x + 12288.0f) - 12288.0f); }

DEVICE int lane_index() { return u32(thread_index()) % kWave; }

DEVICE i64 shuffle_wide(i64 value, int lane) {
  return i64(u64(u32(shuffle(int(value >> 32), lane))) << 32 | u32(shuffle(int(value), lane)));
}

// The sum of `value` over this lane and the lower ones.
DEVICE int running_sum(int value) {
  const int lane = lane_index();
#pragma unroll
  for (int distance = 1; distance < kWave; distance *= 2) {
    const int lower = shuffle(value, maximum(lane - distance, 0));
    if (lane >= distance) value += lower;
  }
  return value;
}

// start + elements, also where `start` is null and the result is never read.
template <typename Bits>
DEVICE const Bits* advance(const Bits* start, i64 elements) {
  return reinterpret_cast<const Bits*>(reinterpret_cast<u64>(start) + u64(elements) * sizeof(Bits));
}

// `count` elements that lie `step` apart, at any alignment, and then zeros.
template <typename Bits>
DEVICE Piece read_piece(const Bits* from, i64 step, int count) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  Piece piece = {};
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i) {
    if (i < count)
      piece.words[i / kPerWord] |= u32(from[i * step]) << (i % kPerWord * 32 / kPerWord);
  }
  return piece;
}
