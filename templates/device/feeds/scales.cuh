// Brings a fold's scales to the consumers of a persistent block. There a step is one block of the
// fold, and the scout loads scales for a leg of Config::kLegSteps steps at a time.
#pragma once

#include "atoms/fragment.cuh"
#include "loops/strips.cuh"

template <typename Config>
struct Leg {
  using Product = ProductOf<Config>;
  using Fragment = NvidiaFragment;
  static constexpr int kRuns = ceil_div(Config::kStrip, Product::kScaleColumns);
  static constexpr int kOwnRows = kChunkRows / Fragment::kRowLanes;
  // From a row's scales to those of the same row in its chunk's second band.
  static constexpr int kBandStep = Fragment::kOwnRows;

  // Of the rows that a consumer's lane has in a chunk, so that one wide read gets them.
  struct alignas(16) LaneScales {
    typename Product::RowScales rows[kOwnRows];
  };

  LaneScales lanes[Config::kLegSteps][Config::kRows / kChunkRows][Fragment::kRowLanes];
  typename Product::ColumnScales runs[Config::kLegSteps][kRuns];

  DEVICE typename Product::RowScales& of_row(int step, u32 row) {
    const u32 band = row % kChunkRows / Fragment::kRows;
    return lanes[step][row / kChunkRows][Fragment::row_lane_of(row)]
        .rows[band * kBandStep + row % Fragment::kOwnRows];
  }

  // Neighbouring lanes load one row's scales for neighbouring blocks, and all loads go together.
  DEVICE void load(const Product& product, const Strip<Config>& strip, int first_step) {
    constexpr int kPerPass = minimum(kWave / Config::kLegSteps, kChunkRows);
    constexpr int kPasses = Config::kRows / kPerPass;
    const Ticket<Config>& ticket = strip.ticket;
    const int rows = strip.rows();
    if (rows == 0) return;
    const int step = lane_index() % Config::kLegSteps;
    const int own = lane_index() / Config::kLegSteps % kPerPass;
    const auto column_scales = [&](int run) {
      return product.column_scales(ticket.tile.group, strip.column() + run * Product::kScaleColumns,
                                   first_step + step);
    };
    const auto first_run = column_scales(minimum(own, kRuns - 1));
    typename Product::RowScales values[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = ticket.rows[minimum(i * kPerPass + own, rows - 1)].index;
      values[i] = product.row_scales(row, first_step + step);
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) of_row(step, i * kPerPass + own) = values[i];
    if (own < kRuns) runs[step][own] = first_run;
#pragma unroll 4
    for (int run = own + kPerPass; run < kRuns; run += kPerPass) {
      runs[step][run] = column_scales(run);
    }
  }
};

template <typename Config>
struct Legs : Ring<Leg<Config>, Config::kLegs> {
  DEVICE void init() {
    Ring<Leg<Config>, Config::kLegs>::init(kWave, Config::kConsumers * kGroupThreads);
  }
};

template <typename Config>
class LegSupplier {
 public:
  DEVICE void supply(const ProductOf<Config>& product, Ticket<Config>& ticket, Legs<Config>& legs) {
    if constexpr (Config::kEarly) wait_for_predecessor();  // It may write the scales.
    wave_barrier();
    for_each_strip_of<Config>(product, ticket, [&](const Strip<Config>& strip) {
#pragma unroll 1
      for (int step = 0; step < strip_steps<Config>(product); step += Config::kLegSteps) {
        legs.wait_empty(at_);
        legs.slots[at_.slot].load(product, strip, step);
        arrive(&legs.full[at_.slot]);
        at_.advance();
      }
    });
  }

 private:
  Cursor<Config::kLegs> at_;
};
