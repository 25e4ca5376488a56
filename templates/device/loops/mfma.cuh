// The main loop for AMD's CDNA GPUs. A block has one tile. While one step along k is multiplied,
// the next is on its way to registers.
#pragma once

#include "feeds/lines.cuh"
#include "intrinsics/hip.cuh"
#include "sinks/store.cuh"
#include "walks/walk.cuh"

template <typename Config>
class MfmaLoop {
  using Product = ProductOf<Config>;
  using WeightFeed = typename Config::WeightFeed;
  using InputFeed = typename Config::InputFeed;
  using Sink = typename Config::Sink;
  using Own = Patch<Config>;

  struct Buffer {
    typename WeightFeed::Buffer weights;
    typename InputFeed::Buffer inputs;
  };

  // The largest tiles fill all of shared memory, so a tile's rows move to registers before it
  // starts.
  union Shared {
    struct {
      Tile tile;
      int members[Config::kRows];
    } found;
    Buffer buffers[Config::kBuffers];
    typename Sink::Shared sink;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes && !Sink::kJoinsTeams);

 public:
  DEVICE static void run(const Product& product) {
    Shared& shared = shared_memory<Shared>();
    const Sink sink(product, shared.sink);
    auto& found = shared.found;
    if (thread_index() < kWave) {
      find_team_tile<Config>(product, sink.tile_number(), found.tile, found.members);
    }
    block_barrier();
    const Tile tile = {uniform(found.tile.group), uniform(found.tile.column),
                       uniform(found.tile.rows)};
    if (tile.rows <= 0) return;

    const int steps = step_count<Config>(product);
    WeightFeed weights({product, tile});
    if (steps > 0) weights.fetch(0);
    InputFeed inputs({product, tile, found.members});
    if (steps > 0) inputs.fetch(0);
    int members[Own::kBands];
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
      members[band] = found.members[minimum(Own::row(band, 0), tile.rows - 1)];
    }
    block_barrier();

    typename Own::Sums sums = {};
    typename Config::Carry carry(product, tile, [&](int band, int) { return members[band]; });
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Buffer& buffer = shared.buffers[u32(step) % Config::kBuffers];
      weights.store(buffer.weights, step);
      inputs.store(buffer.inputs, step);
      block_barrier();
      if (step + 1 < steps) {
        weights.fetch(step + 1);
        inputs.fetch(step + 1);
      }
      multiply_step<Config>(buffer.weights, buffer.inputs, step, tile.rows, sums, carry);
      if constexpr (Config::kBuffers == 1) block_barrier();
    }

    const auto& results = carry.results(sums);
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
      if (Own::row(band, 0) >= tile.rows) break;
      finish_row<Config>(product, tile, product.row(members[band]), results, band, 0, sink);
    }
  }
};
