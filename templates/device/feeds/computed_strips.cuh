// Feeds wgmma weights that are computed, which the consumers give to the matrix unit in registers.
// With Config::kBulkCodes the copy engine brings their first stream. A whole wave copies the rest.
#pragma once

#include "feeds/formula.cuh"
#include "loops/strips.cuh"

template <typename Config>
struct ComputedStrips {
  using Product = ProductOf<Config>;
  using Step = Windows<Config, Config::kStrip>;
  static constexpr int kThreads = kWave;
  static constexpr int kArrivals = kThreads + Config::kBulkCodes;

  DEVICE static void prepare(const Product&) {}

  DEVICE static void start(const Product& product, const Strip<Config>& strip, int step,
                           Buffer<Config>& buffer, Barrier* full) {
    const int group = shuffle(strip.ticket.tile.group, 0);
    const int column = shuffle(strip.column(), 0);
    if constexpr (Config::kBulkCodes) {
      const bool is_apart = Config::kApartRows > 0 && shuffle(strip.ticket.is_apart, 0);
      start_codes(product, group, column, step, is_apart, buffer.weights, full);
    }
    buffer.weights.template start<kWave, Config::kBulkCodes>(product, group, column, step,
                                                             lane_index());
    arrive_after_copies(full);
  }

  template <typename Atom>
  struct LineOf {
    using Line = typename Step::Line;

    const Product& product;
    const Atom& atom;
    const Tile& tile;
    const Step& weights;
    int step;

    DEVICE Line operator()(u32 own) const {
      return weights.line(product, tile.group, tile.column, step, Atom::dot_of(own / 2),
                          atom.column(Atom::slice_of(own / 2), own % 2));
    }
  };
  template <typename Atom>
  using Share = FormulaStep<Config, Atom::kParts, LineOf<Atom>>;

 private:
  // The blocks of a cluster that share weights fetch alternate rows, for all.
  DEVICE static void start_codes(const Product& product, int group, int column, int step,
                                 bool is_apart, Step& to, Barrier* full) {
    constexpr Window kCodes = Config::kWindows[0];
    const auto first = Step::template source<0>(product, 0, group, column, step);
    // The copy engine writes no zeros.
    if (first.bytes == 0)
      to.template start<kWave, 0, 1>(product, group, column, step, lane_index());
    if (lane_index() > 0) return;
    arrive_expecting(full, kCodes.blocks * first.rows * first.bytes);
    if (first.bytes == 0) return;
    const u64 policy = cache_policy(Config::kEvictsWeights);
#pragma unroll
    for (int block = 0; block < kCodes.blocks; ++block) {
      const u8* start = Step::template source<0>(product, block, group, column, step).start;
#pragma unroll
      for (int row = 0; row < kCodes.rows; ++row) {
        if (row >= first.rows) break;
        const u8* from = start + row * first.stride;
        if (Config::kCluster == 1 || is_apart) {
          copy_bytes<1>(to.template row<0>(block, row), from, first.bytes, full, policy);
        } else if (row % Config::kCluster == cluster_rank<Config>()) {
          copy_bytes<Config::kCluster>(to.template row<0>(block, row), from, first.bytes, full,
                                       policy);
        }
      }
    }
  }
};
