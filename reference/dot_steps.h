// One step of each matrix unit on all the rows of a tile, in loops that vectorise. A row that needs
// a unit's rules for NaN or infinity becomes NaN, and is left to the plain model.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "reference/binary.h"
#include "reference/dot_tile.h"
#include "reference/matrix_unit.h"
#include "support/float16.h"
#include "support/float8.h"

namespace isobit::reference {

// These exponents are far enough from the real ones to show through the sum of any two.
inline constexpr int32_t kExponentOfZero = -(1 << 12);
inline constexpr int32_t kExponentOfSpecial = 1 << 14;

// The value is significand * 2^(exponent - fraction bits), negated if `sign` is -1.
struct Parts {
  int32_t sign;
  int32_t exponent;
  uint32_t significand;
};

template <int kBits, int kFraction>
[[gnu::always_inline]] inline Parts split(uint32_t bits) {
  constexpr int32_t kFieldMask = (1 << (kBits - 1 - kFraction)) - 1;
  const auto field = static_cast<int32_t>(bits >> kFraction & kFieldMask);
  const uint32_t significand = (bits & ((1 << kFraction) - 1)) | (field > 0 ? 1 << kFraction : 0);
  const int32_t finite = significand == 0 ? kExponentOfZero : std::max(field, 1) - kFieldMask / 2;
  return {-static_cast<int32_t>(bits >> (kBits - 1)),
          field == kFieldMask ? kExponentOfSpecial : finite, significand};
}

// An operand with 3 fraction bits is an e4m3, whose highest exponent is an ordinary one.
template <int kFraction>
[[gnu::always_inline]] inline Parts split_operand(uint32_t bits) {
  if constexpr (kFraction != 3) return split<16, kFraction>(bits);
  const auto field = static_cast<int32_t>(bits >> 3 & 15);
  const uint32_t significand = (bits & 7) | (field > 0 ? 8 : 0);
  const int32_t finite = significand == 0 ? kExponentOfZero : std::max(field, 1) - kE4M3.bias;
  return {-static_cast<int32_t>(bits >> 7),
          (bits & kE4M3.nan_mask) == kE4M3.nan ? kExponentOfSpecial : finite, significand};
}

// The term as a whole number of quanta, given its significand at its own exponent's quantum.
[[gnu::always_inline]] inline int32_t align(Parts term, int32_t exponent) {
  const auto magnitude =
      static_cast<int32_t>(term.significand >> std::min(exponent - term.exponent, 31));
  return (magnitude ^ term.sign) - term.sign;
}

[[gnu::always_inline]] inline Parts split_float(float value) {
  return split<32, 23>(std::bit_cast<uint32_t>(value));
}

// Raises `largest` to the exponents of a block's products, and returns their sum, each truncated to
// kKept bits below it. That fits 32 bits, though not with the accumulator.
template <int kBlock, int kKept, int kFraction>
[[gnu::always_inline]] inline PerRow<int32_t> aligned_sum(const Tile& tile, int first,
                                                          PerRow<int32_t>& largest) {
  std::array<PerRow<int32_t>, kBlock> signs;
  std::array<PerRow<int32_t>, kBlock> exponents;
  std::array<PerRow<uint32_t>, kBlock> significands;
  for (int k = 0; k < kBlock; ++k) {
    Parts a = split_operand<kFraction>(tile.shared[first + k]);
    a.significand <<= kKept - 2 * kFraction;
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      const Parts b = split_operand<kFraction>(tile.element(first + k, row));
      signs[k][row] = a.sign ^ b.sign;
      exponents[k][row] = a.exponent + b.exponent;
      significands[k][row] = a.significand * b.significand;
      largest[row] = std::max(largest[row], a.exponent + b.exponent);
    }
  }
  PerRow<int32_t> quanta{};
  for (int k = 0; k < kBlock; ++k) {
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      quanta[row] += align({signs[k][row], exponents[k][row], significands[k][row]}, largest[row]);
    }
  }
  return quanta;
}

template <NvidiaRule kRule>
struct NvidiaStep {
  static constexpr int kBlock = kRule.block;

  template <int kFraction>
  [[gnu::always_inline]] static void add(const Tile& tile, int first, PerRow<float>& sums) {
    PerRow<int32_t> largest;
    for (int row = 0; row < kDotWidth; ++row) {
      largest[row] = std::max(split_float(sums[row]).exponent, kRule.least_exponent);
    }
    const auto quanta = aligned_sum<kBlock, kRule.fraction_bits, kFraction>(tile, first, largest);
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      Parts c = split_float(sums[row]);
      c.significand = c.significand << 8 >> (31 - kRule.fraction_bits);
      const double total = static_cast<double>(quanta[row]) + align(c, largest[row]);
      const float sum = toward_zero(total * power_of_two(largest[row] - kRule.fraction_bits));
      sums[row] = largest[row] < kExponentOfSpecial / 2 ? sum : NAN;
    }
  }

  [[gnu::always_inline]] static float toward_zero(double value) {
    const auto nearest = static_cast<float>(value);
    const bool too_far = std::abs(nearest) > std::abs(value) && std::abs(value) < 0x1p128;
    const uint32_t bits = std::bit_cast<uint32_t>(nearest) - (too_far ? 1 : 0);
    return std::bit_cast<float>(bits & ~0U << (23 - kRule.result_bits));
  }
};

struct Cdna2Step {
  static constexpr int kBlock = 4;

  template <int kFraction>
  [[gnu::always_inline]] static void add(const Tile& tile, int first, PerRow<float>& sums) {
    std::array<PerRow<float>, kBlock> p;
    for (int k = 0; k < kBlock; ++k) {
      const float a = factor<kFraction>(tile.shared[first + k]);
      ISOBIT_LOOP_OVER_LANES
      for (int row = 0; row < kDotWidth; ++row) {
        p[k][row] = flush(a * factor<kFraction>(tile.element(first + k, row)));
      }
    }
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      const float block = flush(flush(p[0][row] + p[1][row]) + flush(p[2][row] + p[3][row]));
      sums[row] = flush(sums[row] + block);
    }
  }

  template <int kFraction>
  [[gnu::always_inline]] static float factor(uint32_t bits) {
    const float value = kFraction == 10 ? f16_to_float(bits) : bf16_to_float(bits);
    return (bits & 0x7fff) >> kFraction == 0 ? 0 : value;
  }

  [[gnu::always_inline]] static float flush(float value) {
    return std::abs(value) < FLT_MIN ? 0 : value;
  }
};

struct Cdna3Step {
  static constexpr int kBlock = 8;

  template <int kFraction>
  [[gnu::always_inline]] static void add(const Tile& tile, int first, PerRow<float>& sums) {
    PerRow<int32_t> largest;
    largest.fill(kBelowAllExponents);
    const auto quanta = aligned_sum<kBlock, 24, kFraction>(tile, first, largest);
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      const int exponent = std::max(largest[row], std::max(split_float(sums[row]).exponent, -126));
      const double products = quanta[row] * power_of_two(largest[row] - 24);
      const auto rounded = static_cast<float>(round_down(products, exponent - 31) +
                                              round_down(sums[row], exponent - 24));
      // From here up a product may overflow on its own.
      sums[row] = exponent < 127 ? rounded : NAN;
    }
  }
};

}  // namespace isobit::reference
