// The lines of a tile's two operands in global memory, and the threads that copy each. A line is
// one row's or one column's elements along k.
#pragma once

#include "loops/patch.cuh"

template <typename Config>
struct WeightLines {
  using Product = ProductOf<Config>;
  static constexpr int kMost = Config::kColumns * Product::kDots;
  static constexpr bool kAligned = Product::kWeightsAligned;

  const Product& product;
  const Tile& tile;

  DEVICE int count() const { return kMost; }
  DEVICE i64 stride() const { return product.weight_step(); }
  // Null for a line of zeros.
  DEVICE const typename Product::Element* start(int line) const {
    const int column = tile.column + Patch<Config>::column_of(line);
    return product.weights(Patch<Config>::dot_of(line), tile.group,
                           minimum(column, product.columns() - 1));
  }
};

template <typename Config>
struct InputLines {
  using Product = ProductOf<Config>;
  static constexpr int kMost = Config::kRows;
  static constexpr bool kAligned = Product::kInputsAligned;

  const Product& product;
  const Tile& tile;
  const int* members;

  DEVICE int count() const { return tile.rows; }
  DEVICE i64 stride() const { return product.input_step(); }
  DEVICE const typename Product::Element* start(int line) const {
    return product.input(members[line]);
  }
};

// kSharers neighbouring threads share a line, a piece each. So a thread has the same piece of one
// line in each of several passes.
template <typename Config, typename Lines, int kSharers>
struct OwnLines {
  static constexpr int kPerPass = Config::kTeamThreads / kSharers;
  static constexpr int kPasses = ceil_div(Lines::kMost, kPerPass);
  static_assert(Config::kTeamThreads % kSharers == 0);

  DEVICE explicit OwnLines(const Lines& lines) : count(lines.count()), stride(lines.stride()) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      starts[pass] = lines.start(minimum(line(pass), count - 1));
    }
  }

  DEVICE static int piece() { return team_thread<Config>() % kSharers; }
  DEVICE static int line(int pass) { return team_thread<Config>() / kSharers + pass * kPerPass; }

  const typename Config::Product::Element* starts[kPasses];
  int count;
  i64 stride;
};
