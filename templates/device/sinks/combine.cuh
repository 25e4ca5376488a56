// The sink that also does the next stage, where that adds up runs of rows. Each of a block's teams
// is one wave with one row of a run, and their results meet in shared memory.
#pragma once

#include "tile.cuh"

template <typename Config>
class CombineSink {
  using Product = ProductOf<Config>;
  static constexpr int kTeams = Config::kThreads / Config::kTeamThreads;

 public:
  static constexpr bool kJoinsTeams = true;
  struct Shared {
    typename Product::Output results[kTeams][Config::kColumns];
  };

  DEVICE CombineSink(const Product& product, Shared& shared) : product_(product), shared_(shared) {}

  DEVICE static int team() { return u32(thread_index()) / Config::kTeamThreads; }
  DEVICE int tile_number() const { return (run() * kTeams + team()) * across() + column_tile(); }

  DEVICE void take(const Tile& tile, int /*row*/, int column,
                   const typename Product::Result (&results)[1]) const {
    shared_.results[team()][column - tile.column] = Product::narrow(results[0]);
  }

  // Every thread of the block calls it, whether or not its team had a tile.
  DEVICE void end() const {
    block_barrier();
    for (int i = thread_index(); i < Config::kColumns; i += Config::kThreads) {
      const int column = column_tile() * Config::kColumns + i;
      if (column >= product_.columns()) continue;
      product_.combine(run(), column, &shared_.results[0][i], Config::kColumns);
    }
  }

 private:
  DEVICE int across() const { return column_tiles<Config>(product_); }
  DEVICE int run() const { return u32(block_index()) / across(); }
  DEVICE int column_tile() const { return u32(block_index()) % across(); }

  const Product& product_;
  Shared& shared_;
};
