// Feeds wgmma both operands an element at a time, for layouts that no asynchronous copy can read.
// The gathering waves do all the work, so these two feeds go together.
#pragma once

#include "feeds/gathered.cuh"

template <typename Config>
struct PlainWeights {
  using Step = WeightPanels<Config>;
  static constexpr int kThreads = 1;
  static constexpr int kArrivals = 1;

  DEVICE static void prepare(const ProductOf<Config>&) {}
  DEVICE static void start(const ProductOf<Config>&, const Strip<Config>&, int /*step*/,
                           Buffer<Config>&, Barrier* full) {
    arrive(full);
  }
};

template <typename Config>
struct PlainInputs {
  using Product = ProductOf<Config>;

  template <typename Filler>
  DEVICE static void fill(const Product& product, const Strip<Config>& strip, Filler& filler) {
    using Own = GatherShare<Config>;
    constexpr int kDots = Product::kDots;
    const int rows = strip.rows();
    const auto read = [&](const typename Product::Element* start, i64 stride, int k) {
      return read_piece(advance(start, k * stride), stride, start ? product.depth() - k : 0);
    };
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, filler.advance()) {
      filler.begin(strip, step);
#pragma unroll 1
      for (int panel = 0; panel < Buffer<Config>::kPanels; ++panel) {
        const int k = Own::k(step, panel);
#pragma unroll 1
        for (int octet = 0; octet * 8 < rows; ++octet) {
          *Own::place(filler.buffer().inputs[panel], octet) =
              read(strip.ticket.inputs[Own::line(octet)], product.input_step(), k);
        }
#pragma unroll 1
        for (int i = 0; i < Config::kStrip / 8 * kDots; ++i) {
          const int column = minimum(strip.column() + Own::line(i / kDots), product.columns() - 1);
          *Own::place(filler.buffer().weights[panel][i % kDots], i / kDots) =
              read(product.weights(i % kDots, strip.ticket.tile.group, column),
                   product.weight_step(), k);
        }
      }
      fence_shared_memory();
      arrive(filler.full());
    }
  }
};
