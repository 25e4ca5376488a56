// How a consumer wave's sums reach the sinks of a persistent block: finished, a chunk of rows at a
// time. The sums lie with rows across lanes, so most sinks transpose them through shared memory,
// and they leave it as whole lines of the cache.
//
//   Sink::Shared           its part of shared memory, with init()
//   Sink::kBorrowsBuffer   take() may write the strip's last buffer
//   Sink::kHasWave         a wave of its own runs drain()
//   take(results, shared, buffer)
#pragma once

#include "loops/strips.cuh"

constexpr int kPieceResults = 8;  // Of 16 bits.

template <typename Config>
struct StripResults {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  using Fragment = typename Atom::Fragment;
  static constexpr int kBands = kChunkRows / Fragment::kRows;
  // Of one row, in one consumer's columns.
  static constexpr int kRowPieces = Config::kSlices * Atom::kSliceLines / kPieceResults;
  using Pair = typename Product::Result[Fragment::kOwnRows];
  // A chunk as 16-bit results: for each slice, four matrices of a band by a run of lines.
  using Pairs = u32[Config::kSlices][kBands * Fragment::kOwnLines];

  const Product& product;
  const Atom& atom;
  const typename Atom::Sums& sums;
  const Ticket<Config>& ticket;
  int strip_column;
  int rows;

  // Calls take(slice, matrix, place, column, results) with each pair of this lane's results in the
  // chunk from row `first` on. They are of the rows at `place` and the next, which may not exist.
  template <typename Take>
  DEVICE void for_each_pair(int first, Take take) const {
    typename Product::Row values[kBands][Fragment::kOwnRows];
#pragma unroll
    for (int i = 0; i < kBands * Fragment::kOwnRows; ++i) {
      const int band = i / Fragment::kOwnRows;
      const int row = i % Fragment::kOwnRows;
      values[band][row] = ticket.rows[first + band * Fragment::kRows + Fragment::row(row)];
    }
#pragma unroll
    for (int slice = 0; slice < Config::kSlices; ++slice) {
#pragma unroll
      for (int matrix = 0; matrix < kBands * Fragment::kOwnLines; ++matrix) {
        const int band = matrix / Fragment::kOwnLines;
        const int line = matrix % Fragment::kOwnLines;
        const int top = first + band * Fragment::kRows;
        const int column = strip_column + atom.column(slice, line);
        Pair results;
#pragma unroll
        for (int row = 0; row < Fragment::kOwnRows; ++row) {
          const int i = Atom::sum_count(top) + Fragment::index(line, row);
          results[row] = product.finish(values[band][row], minimum(column, product.columns() - 1),
                                        sums[Atom::part_of(0, slice)][i],
                                        sums[Atom::part_of(Product::kDots - 1, slice)][i]);
        }
        take(slice, matrix, top + Fragment::row(0), column, results);
      }
    }
  }

  DEVICE void finish(int first, Pairs& pairs) const {
    for_each_pair(first, [&](int slice, int matrix, int, int, const Pair& results) {
      pairs[slice][matrix] = Product::narrow_pair(results[0], results[1]);
    });
  }

  // `locate` takes a row of the chunk, and one of the consumer's pieces of it.
  template <typename Locate>
  DEVICE void transpose(const Pairs& pairs, Locate locate) const {
    const int matrix = lane_index() / Fragment::kRows;
    const int row = matrix / Fragment::kOwnLines * Fragment::kRows + lane_index() % Fragment::kRows;
#pragma unroll
    for (int slice = 0; slice < Config::kSlices; ++slice) {
      store_matrices_transposed(locate(row, atom.run(slice, matrix % Fragment::kOwnLines)),
                                pairs[slice]);
    }
  }
};
