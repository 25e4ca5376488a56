// The walk that needs no sort: each block reads all the rows' groups. That saves a launch when rows
// are few. Every row has a number for each column tile, which stands for a tile if the row is the
// first of a run of Config::kRows in its group.
#pragma once

#include "walks/walk.cuh"

template <typename Config>
class ScannedWalk {
  using Product = ProductOf<Config>;
  static constexpr int kRows = Config::kRows;

 public:
  static constexpr int kMembers = kRows;

  DEVICE ScannedWalk(const Product& product, int* members) : product_(product), members_(members) {}

  DEVICE FoundTile find(int number, int /*rank*/) const {
    const int lane = lane_index();
    const int leader = u32(number) / column_tiles<Config>(product_);
    const int column = u32(number) % column_tiles<Config>(product_) * Config::kColumns;
    const int group = product_.group(leader);
    if constexpr (kRows == 1) {
      if (lane == 0) members_[0] = leader;
      return {{group, column, group < 0 ? -1 : 1}};
    }
    int earlier = 0;
    int found = 0;
#pragma unroll 2
    for (int base = 0; base < product_.rows(); base += kWave) {
      const int row = base + lane;
      const bool same =
          (product_.group(minimum(row, product_.rows() - 1)) == group) & (row < product_.rows());
      earlier += count_ones(lanes_where(same && row < leader));
      const u64 joining = lanes_where(same && row >= leader);
      const int place = found + count_ones(joining & ((1ull << lane) - 1));
      if (same && row >= leader && place < kRows) members_[place] = row;
      found += count_ones(joining);
    }
    return {{group, column, group < 0 || earlier % kRows != 0 ? -1 : minimum(found, kRows)}};
  }

  DEVICE FoundTile find_next(int& number, int rank) const {
    FoundTile found{{0, 0, -1}};
    for (; number < product_.rows() * column_tiles<Config>(product_); number += block_count()) {
      wave_barrier();
      found = find(number, rank);
      if (found.tile.rows >= 0) break;
    }
    wave_barrier();
    return found;
  }

  DEVICE int row(const FoundTile&, int place) const { return members_[place]; }
  DEVICE void list(const FoundTile&) const {}

 private:
  const Product& product_;
  int* members_;
};
