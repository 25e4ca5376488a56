// The sink for any output of a persistent block: each lane stores its own results, one by one.
#pragma once

#include "sinks/chunks.cuh"

template <typename Config>
struct ScatteredSink {
  static constexpr bool kBorrowsBuffer = false;
  static constexpr bool kHasWave = false;
  struct Shared {
    DEVICE void init() {}
  };

  DEVICE void take(const StripResults<Config>& strip, Shared&, Buffer<Config>&) {
    using Pair = typename StripResults<Config>::Pair;
    const auto& product = strip.product;
    const auto store = [&](int, int, int place, int column, const Pair& results) {
#pragma unroll
      for (const auto& result : results) {
        if (place < strip.rows && column < product.columns()) {
          product.output(strip.ticket.rows[place].index)[column * product.output_step()] =
              product.narrow(result);
        }
        ++place;
      }
    };
#pragma unroll
    for (int first = 0; first < Config::kRows; first += kChunkRows) {
      if (first >= strip.rows) break;
      strip.for_each_pair(first, store);
    }
  }
};
