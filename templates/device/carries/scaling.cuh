// The step of a fold that every main loop shares: a block's dots are scaled and added to the
// totals.
#pragma once

#include "tile.cuh"

// For one fragment. The functions give an own line's dot, an own row's scales and an own line's.
template <typename Config, typename DotOf, typename RowScalesOf, typename ColumnScalesOf>
DEVICE void add_scaled(const ProductOf<Config>& product, float* totals, const float* sums,
                       DotOf dot_of, RowScalesOf row_scales_of, ColumnScalesOf column_scales_of) {
  using Fragment = typename Config::Atom::Fragment;
#pragma unroll
  for (int line = 0; line < Fragment::kOwnLines; ++line) {
#pragma unroll
    for (int row = 0; row < Fragment::kOwnRows; ++row) {
      const int i = Fragment::index(line, row);
      totals[i] = product.accumulate(dot_of(line), totals[i], Config::Atom::whole(sums[i]),
                                     row_scales_of(row), column_scales_of(line));
    }
  }
}
