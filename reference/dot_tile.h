// The layout in which the fast dot reads its operands: a lane for each row.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "reference/dot.h"
#include "reference/vectorize.h"

namespace isobit::reference {

template <typename T>
using PerRow = std::array<T, kDotWidth>;

// A cache line of each row.
inline constexpr int kTileLength = 32;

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

}  // namespace isobit::reference
