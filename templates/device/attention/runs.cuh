// The walk of the attention loop. A tile is a run of tokens that share their keys, by some heads
// that share them too. Runs end at each multiple of Config::kTileTokens.
#pragma once

#include "attention/range.cuh"
#include "tile.cuh"

// One block writes the number of runs, and then each one's first token and length.
template <typename Config>
struct ListRuns {
  DEVICE static void run(const ProductOf<Config>& product) {
    int& count = shared_memory<int>();
    if (thread_index() == 0) count = 0;
    take_turn();
    block_barrier();
    for (i64 token = thread_index(); token < product.tokens(); token += Config::kThreads) {
      if (token % Config::kTileTokens != 0 && product.share_keys(token - 1, token)) continue;
      const i64 limit =
          minimum(product.tokens(), (token / Config::kTileTokens + 1) * Config::kTileTokens);
      i64 end = token + 1;
      while (end < limit && product.share_keys(token, end)) ++end;
      int* entry = product.runs() + 1 + 2 * i64(shared_increment(&count));
      entry[0] = int(token);
      entry[1] = int(end - token);
    }
    block_barrier();
    if (thread_index() == 0) product.runs()[0] = count;
  }
};

template <typename Config>
struct RowTile {
  using Product = ProductOf<Config>;
  static constexpr int kGroups = Product::kHeads / Config::kTileHeads;

  DEVICE static u32 count(const Product& product) {
    if constexpr (Config::kListed) {
      return u32(product.runs()[0]) * kGroups;
    } else {
      return u32(product.tokens()) * kGroups;
    }
  }

  // Later tokens see more keys, so they come first.
  DEVICE RowTile(const Product& product, u32 number)
      : first_token(int(count(product) / kGroups - 1 - number / kGroups)),
        first_head(int(number % kGroups) * Config::kTileHeads),
        rows(Config::kTileHeads) {
    if constexpr (Config::kListed) {
      const int* entry = product.runs() + 1 + 2 * i64(first_token);
      first_token = entry[0];
      rows *= entry[1];
    }
    // Each wave finds these for itself.
    for (int place = lane_index(); place < rows; place += kWave) {
      const typename Product::Row own = row(product, place);
      segments = segments.hull(product.segments(own));
      blocks = blocks.hull(blocks_of(product, own));
      keys = keys.hull(product.keys(own));
      open = open.overlap(blocks_of(product, own)).overlap(product.keys(own).whole_blocks());
    }
    segments = segments.hull_of_wave();
    blocks = blocks.hull_of_wave();
    keys = keys.hull_of_wave();
    open = Product::kHasPattern ? Range::none() : open.overlap_of_wave();
  }

  // The blocks for which a row takes a turn.
  DEVICE static Range blocks_of(const Product& product, const typename Product::Row& row) {
    return product.blocks(row).overlap(product.segments(row).scaled(Product::kSegmentBlocks));
  }

  // Places past the end repeat the last row.
  DEVICE int token(int place) const {
    return first_token + minimum(place, rows - 1) / Config::kTileHeads;
  }
  DEVICE int head(int place) const {
    return first_head + minimum(place, rows - 1) % Config::kTileHeads;
  }
  DEVICE typename Product::Row row(const Product& product, int place) const {
    return product.row(token(place), head(place));
  }

  int first_token;
  int first_head;
  int rows;
  // Of all its rows together.
  Range segments = Range::none();
  Range blocks = Range::none();
  Range keys = Range::none();
  // The blocks in which every row sees every key.
  Range open = Range::all();
};
