// The walk of the attention loop. A tile is a run of tokens that share their keys, by some heads
// that share them too. A run starts at each multiple of Config::kTileTokens, and at each *break*:
// another token that doesn't share the keys of the one before.
#pragma once

#include "attention/range.cuh"
#include "tile.cuh"

// The places in Product::runs().
constexpr int kBreakCount = 0;
constexpr int kClaimCount = 1;
constexpr int kFirstBreak = 2;

// One block lists the breaks.
template <typename Config>
struct ListBreaks {
  static constexpr int kBatch = 8;  // The tokens whose loads a thread has under way at once.

  DEVICE static void run(const ProductOf<Config>& product) {
    int& count = shared_memory<int>();
    if (thread_index() == 0) count = 0;
    take_turn();
    block_barrier();
    constexpr int kStep = Config::kThreads;
    for (i64 first = thread_index(); first < product.tokens(); first += kBatch * kStep) {
      bool breaks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const i64 token = minimum(first + i * kStep, product.tokens() - 1);
        breaks[i] = !product.share_keys(maximum(token - 1, i64(0)), token);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const i64 token = first + i * kStep;
        if (breaks[i] && token < product.tokens() && u32(token) % Config::kTileTokens != 0)
          product.runs()[kFirstBreak + i64(shared_increment(&count))] = int(token);
      }
    }
    block_barrier();
    if (thread_index() == 0) {
      product.runs()[kBreakCount] = count;
      product.runs()[kClaimCount] = 0;
    }
  }
};

template <typename Config>
struct RowTile {
  using Product = ProductOf<Config>;
  static constexpr int kGroups = Product::kHeads / Config::kTileHeads;
  static constexpr int kMostRows = Config::kTileTokens * Config::kTileHeads;

  DEVICE static u32 count(const Product& product) {
    u32 runs = (u32(product.tokens()) + Config::kTileTokens - 1) / Config::kTileTokens;
    if constexpr (Config::kListed) runs += product.runs()[kBreakCount];
    return runs * kGroups;
  }

  RowTile() = default;

  // Each wave finds all this for itself. Later tokens see more keys, so they come first, but for
  // the breaks, which may be decoding.
  DEVICE RowTile(const Product& product, u32 number, u32 count)
      : first_token(int(count / kGroups - 1 - number / kGroups) * u32(Config::kTileTokens)),
        first_head(int(number % kGroups) * Config::kTileHeads),
        rows(Config::kTileHeads),
        segments(Range::none()),
        blocks(Range::none()),
        keys(Range::none()),
        open(Range::all()) {
    if constexpr (Config::kListed) {
      if (number / kGroups < u32(product.runs()[kBreakCount]))
        first_token = product.runs()[kFirstBreak + i64(number / kGroups)];
      rows *= run_length(product, first_token);
    }
    constexpr int kLanes = kMostRows <= 4 ? 4 : kMostRows <= 8 ? 8 : kWave;
#pragma unroll
    for (int first = 0; first < kMostRows; first += kLanes) {
      const typename Product::Row own = row(product, first + lane_index() % kLanes);
      segments = segments.hull(product.segments(own));
      blocks = blocks.hull(blocks_of(product, own));
      keys = keys.hull(product.keys(own));
      open = open.overlap(blocks_of(product, own)).overlap(product.keys(own).whole_blocks());
    }
    segments = segments.hull_of_lanes(kLanes);
    blocks = blocks.hull_of_lanes(kLanes);
    keys = keys.hull_of_lanes(kLanes);
    open = Product::kHasPattern ? Range::none() : open.overlap_of_lanes(kLanes);
  }

  DEVICE static int run_length(const Product& product, int first) {
    const int most = int(minimum(product.tokens() - first,
                                 i64(Config::kTileTokens - u32(first) % Config::kTileTokens)));
#pragma unroll 1
    for (int done = 0; done < most; done += kWave) {
      const int other = first + minimum(done + lane_index(), most - 1);
      const u64 ends = lanes_where(!product.share_keys(first, other));
      if (ends != 0) return done + count_ones(~ends & (ends - 1));
    }
    return most;
  }

  // The blocks for which a row takes a turn.
  DEVICE static Range blocks_of(const Product& product, const typename Product::Row& row) {
    return product.blocks(row).overlap(product.segments(row).scaled(Product::kSegmentBlocks));
  }

  // Places past the end repeat the last row.
  DEVICE int token(int place) const {
    return first_token + u32(minimum(place, rows - 1)) / Config::kTileHeads;
  }
  DEVICE int head(int place) const {
    return first_head + u32(minimum(place, rows - 1)) % Config::kTileHeads;
  }
  DEVICE typename Product::Row row(const Product& product, int place) const {
    return product.row(token(place), head(place));
  }

  int first_token;
  int first_head;
  int rows;
  // Of all its rows together.
  Range segments;
  Range blocks;
  Range keys;
  // The blocks in which every row sees every key.
  Range open;
};
