// A block's piece of work: a tile, with all its segments or else one of Config::kSpread shares.
#pragma once

#include "attention/parts.cuh"
#include "attention/runs.cuh"

template <typename Config>
struct Share : RowTile<Config> {
  using Product = ProductOf<Config>;
  using RowTile<Config>::segments;
  using RowTile<Config>::blocks;
  static constexpr int kSpread = Config::kSpread;

  Share() = default;

  // First shares are never idle, so they come first. Threads with each `place` in the tile must
  // call this.
  DEVICE Share(const Product& product, u32 number, u32 tiles, int place)
      : RowTile<Config>(product, kSpread > 1 ? number % tiles : number, tiles),
        is_spread(false),
        is_idle(false) {
    if constexpr (kSpread > 1) {
      const int share = number / tiles;
      is_spread = segments.length() > 1 && segments.length() <= Slots<Config>::per_row(product);
      if (share == 0 && place < this->rows)
        product.is_spread()[this->token(place) * Product::kHeads + this->head(place)] = is_spread;
      if (is_spread) {
        const int each = ceil_div(int(segments.length()), kSpread);
        segments =
            segments.overlap({segments.first + share * each, segments.first + (share + 1) * each});
      }
      is_idle = is_spread ? segments.is_empty() : share > 0;
    }
    blocks = segments.is_empty() ? Range::none()
                                 : blocks.overlap(segments.scaled(Product::kSegmentBlocks));
  }

  bool is_spread;
  bool is_idle;
};
