// The carry of a patch under a fold: each block's sums start from zero, and are scaled and added to
// totals in registers. A block's scales are on their way to registers while its sums are made.
#pragma once

#include "carries/scaling.cuh"
#include "loops/patch.cuh"

template <typename Config>
class PatchFold {
  using Product = ProductOf<Config>;
  using Own = Patch<Config>;
  using Fragment = typename Own::Fragment;
  using Sums = typename Own::Sums;

 public:
  // Steps are cut into runs of this length, so that blocks end where runs do.
  static constexpr int kRun = minimum(Config::kDepth, Product::kBlockUnit);

  // `member_of(band, own_row)` gives the number of one of this lane's rows.
  template <typename MemberOf>
  DEVICE PatchFold(const Product& product, const Tile& tile, MemberOf member_of)
      : product_(product), tile_(tile) {
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
#pragma unroll
      for (int row = 0; row < Own::kOwnRows; ++row) members_[band][row] = member_of(band, row);
    }
    load_scales(0);
  }

  // Of the run that starts at k.
  DEVICE void after_run(int k, Sums& sums) {
    const int depth = product_.depth();
    if (k >= depth || (block_of(k + kRun) == block_of(k) && k + kRun < depth)) return;
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
      if (Own::is_spare(band, tile_.rows)) break;
#pragma unroll
      for (int slice = 0; slice < Own::kSlices; ++slice) {
        const int first = slice * Fragment::kOwnLines;
        add_scaled<Config>(
            product_, totals_[slice][band], sums[slice][band],
            [&](int line) { return Own::own_dot_of(first + line); },
            [&](int row) { return rows_[band][row % Own::kOwnRows]; },
            [&](int line) { return columns_[Own::own_column_of(first + line) / kSharing]; });
#pragma unroll
        for (float& sum : sums[slice][band]) sum = 0;
      }
    }
    load_scales(block_of(k) + 1);
  }

  DEVICE const Sums& results(Sums&) const { return totals_; }

 private:
  // A lane's own columns have the same scales in sets of this many.
  static constexpr int kSharing = minimum(Product::kScaleColumns, Fragment::kNeighbours) *
                                  ceil_div(Product::kScaleColumns, Fragment::kLineRun);
  static constexpr int kColumnScales = ceil_div(Own::kOwnColumns, kSharing);

  DEVICE static int block_of(int k) { return u32(k) / Product::kBlockLength; }

  DEVICE void load_scales(int block) {
#pragma unroll
    for (int i = 0; i < kColumnScales; ++i) {
      columns_[i] = product_.column_scales(tile_.group, Own::column(tile_, i * kSharing), block);
    }
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
      if (Own::is_spare(band, tile_.rows)) break;
#pragma unroll
      for (int row = 0; row < Own::kOwnRows; ++row) {
        rows_[band][row] = product_.row_scales(members_[band][row], block);
      }
    }
  }

  const Product& product_;
  const Tile tile_;
  int members_[Own::kBands][Own::kOwnRows];
  typename Product::RowScales rows_[Own::kBands][Own::kOwnRows];
  typename Product::ColumnScales columns_[kColumnScales];
  Sums totals_ = {};
};
