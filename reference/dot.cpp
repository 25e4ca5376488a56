#include "reference/dot.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "reference/matrix_unit.h"
#include "reference/operations.h"
#include "reference/vectorize.h"
#include "support/float16.h"

namespace isobit::reference {
namespace {

template <typename T>
using PerRow = std::array<T, kDotWidth>;

// A cache line of each row.
constexpr int kTileLength = 32;

// One stretch of k, filled up with zeros, and transposed so that a vector holds one k of each row.
struct Tile {
  using Words = std::array<uint32_t, kDotWidth * kTileLength / 2>;

  std::array<uint16_t, kTileLength> shared;
  Words pairs;

  [[gnu::always_inline]] void fill(const void* shared_row, std::span<const void* const> rows,
                                   int64_t first, int64_t length) {
    copy_line(shared.data(), shared_row, first, length);
    for (size_t row = 0; row < kDotWidth; ++row) {
      copy_line(&pairs[row * kTileLength / 2], rows[std::min(row, rows.size() - 1)], first, length);
    }
    // Four perfect shuffles transpose 16 by 16 words, and each is a few vector permutes.
    Words spare;
    shuffle(pairs, spare);
    shuffle(spare, pairs);
    shuffle(pairs, spare);
    shuffle(spare, pairs);
  }

  [[gnu::always_inline]] static void shuffle(const Words& from, Words& to) {
    ISOBIT_LOOP_OVER_LANES
    for (size_t i = 0; i < from.size() / 2; ++i) {
      to[2 * i] = from[i];
      to[2 * i + 1] = from[from.size() / 2 + i];
    }
  }

  [[gnu::always_inline]] static void copy_line(void* line, const void* row, int64_t first,
                                               int64_t length) {
    const uint16_t* from = static_cast<const uint16_t*>(row) + first;
    if (length >= kTileLength) {
      std::memcpy(line, from, kTileLength * sizeof *from);
    } else {
      std::memset(line, 0, kTileLength * sizeof *from);
      std::memcpy(line, from, length * sizeof *from);
    }
  }

  uint32_t element(int k, int row) const {
    return pairs[k / 2 * kDotWidth + row] >> (k % 2 * 16) & 0xffff;
  }
};

// These exponents are far enough from the real ones to show through the sum of any two.
constexpr int32_t kExponentOfZero = -(1 << 12);
constexpr int32_t kExponentOfSpecial = 1 << 14;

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

// The term as a whole number of quanta, given its significand at its own exponent's quantum.
[[gnu::always_inline]] inline int32_t align(Parts term, int32_t exponent) {
  const auto magnitude =
      static_cast<int32_t>(term.significand >> std::min(exponent - term.exponent, 31));
  return (magnitude ^ term.sign) - term.sign;
}

[[gnu::always_inline]] inline float toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  const bool too_far = std::abs(nearest) > std::abs(value) && std::abs(value) < 0x1p128;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - (too_far ? 1 : 0)) + 0.0F;
}

// One step of each row. A row that meets a NaN or an infinity becomes NaN, and stays so.
template <NvidiaRule kRule, int kFraction>
[[gnu::always_inline]] inline void add_block(const Tile& tile, int first, PerRow<float>& sums) {
  std::array<PerRow<int32_t>, kRule.block> signs;
  std::array<PerRow<int32_t>, kRule.block> exponents;
  std::array<PerRow<uint32_t>, kRule.block> significands;
  PerRow<int32_t> largest;
  for (int row = 0; row < kDotWidth; ++row) {
    const Parts c = split<32, 23>(std::bit_cast<uint32_t>(sums[row]));
    largest[row] = std::max(c.exponent, kRule.least_exponent);
  }
  for (int k = 0; k < kRule.block; ++k) {
    Parts a = split<16, kFraction>(tile.shared[first + k]);
    a.significand <<= kRule.fraction_bits - 2 * kFraction;
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      const Parts b = split<16, kFraction>(tile.element(first + k, row));
      signs[k][row] = a.sign ^ b.sign;
      exponents[k][row] = a.exponent + b.exponent;
      significands[k][row] = a.significand * b.significand;
      largest[row] = std::max(largest[row], a.exponent + b.exponent);
    }
  }
  // The products fit 32 bits together, but not with c.
  PerRow<int32_t> quanta{};
  for (int k = 0; k < kRule.block; ++k) {
    ISOBIT_LOOP_OVER_LANES
    for (int row = 0; row < kDotWidth; ++row) {
      quanta[row] += align({signs[k][row], exponents[k][row], significands[k][row]}, largest[row]);
    }
  }
  ISOBIT_LOOP_OVER_LANES
  for (int row = 0; row < kDotWidth; ++row) {
    Parts c = split<32, 23>(std::bit_cast<uint32_t>(sums[row]));
    c.significand <<= kRule.fraction_bits - 23;
    const uint64_t quantum = static_cast<uint64_t>(largest[row] - kRule.fraction_bits + 1023) << 52;
    const double total = static_cast<double>(quanta[row]) + align(c, largest[row]);
    const float sum = toward_zero(total * std::bit_cast<double>(quantum));
    sums[row] = largest[row] < kExponentOfSpecial / 2 ? sum : NAN;
  }
}

template <NvidiaRule kRule>
[[gnu::always_inline]] inline void add_tile(DType dtype, const Tile& tile, PerRow<float>& sums) {
  for (int first = 0; first < kTileLength; first += kRule.block) {
    if (dtype == DType::F16) {
      add_block<kRule, 10>(tile, first, sums);
    } else {
      add_block<kRule, 7>(tile, first, sums);
    }
  }
}

// A block of zeros leaves a sum as it is, so the last tile may run past the end.
ISOBIT_VECTORIZED void nvidia_dots(MatrixUnit unit, DType dtype, const void* shared,
                                   std::span<const void* const> rows, int64_t count,
                                   float* results) {
  PerRow<float> sums{};
  for (int64_t first = 0; first < count; first += kTileLength) {
    Tile tile;
    tile.fill(shared, rows, first, count - first);
    if (unit == MatrixUnit::Ampere) {
      add_tile<kAmpereRule>(dtype, tile, sums);
    } else {
      add_tile<kHopperRule>(dtype, tile, sums);
    }
  }
  std::copy_n(sums.begin(), rows.size(), results);
}

template <typename T, typename Widen>
[[gnu::always_inline]] inline void multiply_as(const void* a, const void* b, Widen widen,
                                               std::span<float> products) {
  for (size_t k = 0; k < products.size(); ++k) {
    products[k] = widen(static_cast<const T*>(a)[k]) * widen(static_cast<const T*>(b)[k]);
  }
}

ISOBIT_VECTORIZED void multiply(DType dtype, const void* a, const void* b,
                                std::span<float> products) {
  if (dtype == DType::F16) return multiply_as<uint16_t>(a, b, f16_to_float, products);
  if (dtype == DType::BF16) return multiply_as<uint16_t>(a, b, bf16_to_float, products);
  multiply_as<float>(a, b, std::identity(), products);
}

}  // namespace

void dot_rows(MatrixUnit unit, DType dtype, const void* shared, std::span<const void* const> rows,
              int64_t count, float* results) {
  if (unit == MatrixUnit::Portable || dtype == DType::F32) {
    std::vector<float> products(count);
    for (size_t row = 0; row < rows.size(); ++row) {
      multiply(dtype, shared, rows[row], products);
      results[row] = tree_sum(products);
    }
    return;
  }
  const bool nvidia = unit != MatrixUnit::Cdna2 && unit != MatrixUnit::Cdna3;
  if (nvidia) nvidia_dots(unit, dtype, shared, rows, count, results);
  for (size_t row = 0; row < rows.size(); ++row) {
    if (nvidia && !std::isnan(results[row])) continue;
    // Without the addition, a block of padding could turn an AMD unit's -0 into +0.
    results[row] = step(unit, dtype, static_cast<const uint16_t*>(shared),
                        static_cast<const uint16_t*>(rows[row]), count, 0) +
                   0.0F;
  }
}

}  // namespace isobit::reference
