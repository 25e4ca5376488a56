// The sink that stores a patch's results straight from registers, and how a patch reaches any sink.
#pragma once

#include "loops/patch.cuh"

// Finishes one of this lane's rows, and gives the sink each run of neighbouring results.
template <typename Config, typename Sink>
DEVICE void finish_row(const ProductOf<Config>& product, const Tile& tile,
                       const typename Config::Product::Row& row,
                       const typename Patch<Config>::Sums& sums, int band, int own_row,
                       const Sink& sink) {
  using Own = Patch<Config>;
  constexpr int kRun = Own::Fragment::kNeighbours;
#pragma unroll
  for (int own = 0; own < Own::kOwnColumns; own += kRun) {
    const int first = Own::column(tile, own);
    if (first >= product.columns()) continue;
    typename Config::Product::Result results[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool exists = i == 0 || Config::Product::kOutputAligned;
      results[i] =
          product.finish(row, exists ? first + i : minimum(first + i, product.columns() - 1),
                         Own::sum(sums, 0, own + i, band, own_row),
                         Own::sum(sums, Own::kDots - 1, own + i, band, own_row));
    }
    sink.take(tile, row.index, first, results);
  }
}

template <typename Config>
class StoreSink {
  using Product = ProductOf<Config>;

 public:
  static constexpr bool kJoinsTeams = false;
  struct Shared {};

  DEVICE StoreSink(const Product& product, Shared&) : product_(product) {}

  DEVICE static int team() { return 0; }
  DEVICE int tile_number() const { return block_index(); }

  // The first column exists.
  template <int kRun>
  DEVICE void take(const Tile&, int row, int first,
                   const typename Product::Result (&results)[kRun]) const {
    auto* output = product_.output(row);
    if constexpr (kRun == 4 && Product::kOutputAligned) {
      *reinterpret_cast<Quad*>(output + first) = {Product::narrow_pair(results[0], results[1]),
                                                  Product::narrow_pair(results[2], results[3])};
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i > 0 && first + i >= product_.columns()) break;
        output[(first + i) * product_.output_step()] = Product::narrow(results[i]);
      }
    }
  }

  DEVICE void end() const {}

 private:
  const Product& product_;
};
