// The main loop for few rows, for any layout and for every NVIDIA GPU from sm_80. A team of waves
// has one tile, which it feeds through a ring of Config::kBuffers steps, Config::kAhead of them in
// flight. A block is one team, unless its sink joins several.
#pragma once

#include "feeds/lines.cuh"
#include "intrinsics/cuda.cuh"
#include "sinks/store.cuh"
#include "walks/walk.cuh"

template <typename Config>
class MmaLoop {
  using Product = ProductOf<Config>;
  using WeightFeed = typename Config::WeightFeed;
  using InputFeed = typename Config::InputFeed;
  using Sink = typename Config::Sink;
  using Own = Patch<Config>;
  static constexpr int kAhead = Config::kAhead;

  struct Team {
    typename WeightFeed::Buffer weights[Config::kBuffers];
    typename InputFeed::Buffer inputs[Config::kBuffers];
    Tile tile;
    int members[Config::kRows];
  };

  struct Shared {
    Team teams[Config::kThreads / Config::kTeamThreads];
    typename Sink::Shared sink;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

 public:
  DEVICE static void run(const Product& product) {
    Shared& shared = shared_memory<Shared>();
    if constexpr (!Config::kEarly && !Config::kPrefetches) take_turn();
    const Sink sink(product, shared.sink);
    compute_tile(product, shared.teams[Sink::team()], sink);
    sink.end();
  }

 private:
  DEVICE static void meet() {
    if constexpr (Config::kTeamThreads == kWave) {
      wave_barrier();
    } else {
      block_barrier();
    }
  }

  DEVICE static void prefetch_weights(const WeightLines<Config>& lines) {
    for (int line = team_thread<Config>(); line < lines.count(); line += Config::kTeamThreads) {
      const auto* start = lines.start(line);
      if (start) prefetch(start, lines.product.depth() / Product::kPieceElements);
    }
  }

  DEVICE static void compute_tile(const Product& product, Team& team, const Sink& sink) {
    if (team_thread<Config>() < kWave) {
      find_team_tile<Config>(product, sink.tile_number(), team.tile, team.members);
    }
    meet();
    const Tile tile = team.tile;
    if (tile.rows < 0) {
      // If no block waited, this step could end before its predecessor.
      if (Sink::kJoinsTeams || block_index() == 0) wait_for_predecessor();
      return;
    }

    const int steps = step_count<Config>(product);
    const WeightFeed weights({product, tile});
    if constexpr (Config::kPrefetches) {
      prefetch_weights({product, tile});
      if constexpr (!Config::kEarly) take_turn();
    }
    // Early, the first weights stream in while the step that makes the inputs is still running.
    if constexpr (Config::kEarly) {
#pragma unroll 1
      for (int step = 0; step < minimum(kAhead, steps); ++step) {
        weights.start(team.weights[step], step);
      }
    }
    const InputFeed inputs({product, tile, team.members});
    const auto member_of = [&](int band, int row) {
      return team.members[minimum(Own::row(band, row), tile.rows - 1)];
    };
    // The first band's values load now, to keep their latency out of a short epilogue.
    const typename Product::Row first_rows[2] = {product.row(member_of(0, 0)),
                                                 product.row(member_of(0, 1))};
    if constexpr (Config::kEarly) take_turn();
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      if (step < steps) {
        if constexpr (!Config::kEarly) weights.start(team.weights[step], step);
        inputs.start(team.inputs[step], step);
      }
      commit_copies();
    }

    typename Own::Sums sums = {};
    typename Config::Carry carry(product, tile, member_of);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<kAhead - 1>();
      meet();
      const int next = step + kAhead;
      if (next < steps) {
        weights.start(team.weights[u32(next) % Config::kBuffers], next);
        inputs.start(team.inputs[u32(next) % Config::kBuffers], next);
      }
      commit_copies();
      const int slot = u32(step) % Config::kBuffers;
      const auto& own = weights.step_in(team.weights[slot], step);
      // With no branch in it, a usual step's loads, arithmetic and products all overlap.
      if constexpr (WeightFeed::kHasOddSteps) {
        if (own.odd_runs() == 0) {
          multiply_step<Config>(own.usual(), team.inputs[slot], step, tile.rows, sums, carry);
          continue;
        }
      }
      multiply_step<Config>(own, team.inputs[slot], step, tile.rows, sums, carry);
    }

    const auto& results = carry.results(sums);
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
#pragma unroll
      for (int row = 0; row < Own::kOwnRows; ++row) {
        if (Own::row(band, row) >= tile.rows) continue;
        finish_row<Config>(product, tile,
                           band == 0 ? first_rows[row] : product.row(member_of(band, row)), results,
                           band, row, sink);
      }
    }
  }
};
