// The main loop for many rows on sm_90a: persistent blocks, with a role for each wave.
//
// Weights take wgmma's fixed 64-wide side and rows its other side, whose width each tile picks at
// run time. So a group pays for its rows rounded up to kRowUnit, not to a whole tile.
//
//   wave 0      plans tiles: finds their rows, and what the epilogue needs of each
//   wave 1      copies weights, with TMA; a cluster's blocks fetch a part each for all of them
//   waves 2, 3  gather rows, with cp.async
//   the others  kConsumers warpgroups, which multiply and then finish their own columns

constexpr int kGroupThreads = 128;
constexpr int kGatherThreads = 64;
constexpr int kConsumerWaves = kConsumers * 4;
constexpr int kLinePieces = 8;  // The swizzle fixes a line in shared memory at 128 bytes.
constexpr int kLineElements = kLinePieces * kPieceElements;
constexpr int kPanels = kDepth / kLineElements;
constexpr int kBandBytes = 8 * kLinePieces * sizeof(Piece);
constexpr int kWavePieces = 2 * kSlices;  // A wave's share of an output row.
static_assert(kColumns == kConsumers * kSlices * 64 && kRows % 16 == 0);

struct Buffer {
  Piece weights[kPanels][kDots][kColumns][kLinePieces];
  Piece inputs[kPanels][kRows][kLinePieces];
};

struct Plan {
  const u16* inputs[kRows];
  Stage::Row rows[kRows];  // Up to a multiple of 16, the last row repeats.
  Tile tile;
};

// A ring of kCount slots between writers and readers, each of which keeps a Cursor.
template <int kCount>
struct Ring {
  struct Cursor {
    int slot = 0;
    int lap = 0;

    DEVICE void advance() {
      if (++slot == kCount) {
        slot = 0;
        lap ^= 1;
      }
    }
  };

  Barrier full[kCount];
  Barrier empty[kCount];

  DEVICE void init(int writers, int readers) {
    for (int slot = 0; slot < kCount; ++slot) {
      init_barrier(&full[slot], writers);
      init_barrier(&empty[slot], readers);
    }
  }
  DEVICE void wait_full(Cursor at) { wait_for_phase(&full[at.slot], at.lap); }
  DEVICE void wait_empty(Cursor at) { wait_for_phase(&empty[at.slot], at.lap ^ 1); }
};
using BufferCursor = Ring<kBuffers>::Cursor;

struct Shared {
  Buffer buffers[kBuffers];
  Piece staging[kConsumerWaves][16 * kWavePieces];
  Plan plans[kPlans];
  Ring<kBuffers> buffer_ring;
  Ring<kPlans> plan_ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE int cluster_rank() { return u32(block_index()) % kCluster; }

DEVICE void plan_tiles(const Stage& stage, Shared& shared) {
  const TileWalk walk(stage);
  Ring<kPlans>::Cursor at;
  for (int number = block_index() / kCluster;; number += block_count() / kCluster) {
    int first = 0;
    const Tile tile = walk.find(number, cluster_rank(), first);
    shared.plan_ring.wait_empty(at);
    Plan& plan = shared.plans[at.slot];
    if (tile.rows > 0) {
      constexpr int kPerLane = ceil_div(kRows, kWave);
      int rows[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        rows[i] = stage.row_at(first + minimum(lane_index() + i * kWave, tile.rows - 1));
      }
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int place = lane_index() + i * kWave;
        if (place >= ceil_div(tile.rows, 16) * 16) break;
        plan.inputs[place] = stage.input(rows[i]);
        plan.rows[place] = stage.row(rows[i]);
      }
    }
    if (lane_index() == 0) plan.tile = tile;
    arrive(&shared.plan_ring.full[at.slot]);
    if (tile.rows < 0) return;
    at.advance();
  }
}

// Calls `work` on each of the block's plans in turn.
template <typename Work>
DEVICE void for_each_plan(Shared& shared, Work work) {
  for (Ring<kPlans>::Cursor at;; at.advance()) {
    shared.plan_ring.wait_full(at);
    const Plan& plan = shared.plans[at.slot];
    if (plan.tile.rows < 0) return;
    work(plan);
    arrive(&shared.plan_ring.empty[at.slot]);
  }
}

// One thread calls it. The bucket past the last group lies outside the map, and so reads zeros.
DEVICE void copy_weights(const Stage& stage, Shared& shared) {
  const u64 policy = cache_policy(kEvictWeights);
  const int own_lines = cluster_rank() * (kColumns / kCluster);
  BufferCursor at;
  for_each_plan(shared, [&](const Plan& plan) {
    const Tile tile = plan.tile;
#pragma unroll 1
    for (int step = 0; step < step_count(stage); ++step, at.advance()) {
      shared.buffer_ring.wait_empty(at);
      Barrier* full = &shared.buffer_ring.full[at.slot];
      arrive_expecting(full, sizeof(Buffer::weights));
#pragma unroll
      for (int dot = 0; dot < kDots; ++dot) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_box<kCluster>(shared.buffers[at.slot].weights[panel][dot][own_lines],
                             stage.weight_map(dot), step * kDepth + panel * kLineElements,
                             tile.column + own_lines, tile.group, full, policy);
        }
      }
    }
  });
}

// Each thread copies the same piece of every eighth row.
DEVICE void gather_step(const Stage& stage, const Plan& plan, int rows, int step, Buffer& buffer) {
  constexpr int kBatch = 6;  // Addresses that are read together, to wait for them once.
  const int piece = u32(thread_index()) % kLinePieces;
  const int first_line = u32(thread_index()) % kGatherThreads / kLinePieces;
#pragma unroll
  for (int octet = 0; octet < kRows / 8; octet += kBatch) {
    if (octet * 8 >= rows) break;
    const int count = minimum(kBatch, kRows / 8 - octet);
    const u16* starts[kBatch];
#pragma unroll
    for (int i = 0; i < count; ++i) starts[i] = plan.inputs[(octet + i) * 8 + first_line];
#pragma unroll
    for (int i = 0; i < count * kPanels; ++i) {
      const int line = (octet + i / kPanels) * 8 + first_line;
      const int k = step * kDepth + i % kPanels * kLineElements + piece * kPieceElements;
      const u16* start = starts[i / kPanels];
      if (line < rows) {
        copy_async(&buffer.inputs[i % kPanels][line][piece ^ first_line], advance(start, k),
                   start ? 2 * piece_length(stage, k) : 0);
      }
    }
  }
}

DEVICE void gather_inputs(const Stage& stage, Shared& shared) {
  BufferCursor at;
  for_each_plan(shared, [&](const Plan& plan) {
    const int rows = shuffle(plan.tile.rows, 0);
#pragma unroll 1
    for (int step = 0; step < step_count(stage); ++step, at.advance()) {
      shared.buffer_ring.wait_empty(at);
      gather_step(stage, plan, rows, step, shared.buffers[at.slot]);
      arrive_after_copies(&shared.buffer_ring.full[at.slot]);
    }
  });
  commit_copies();
  wait_for_copies<0>();
}

// Lane 4l + r of a wave holds sums[dot][slice][4 * octet + 2 * half + odd] for row
// 8 * octet + 2r + odd, and for line l of the band that band_column() gives.
using Sums = float[kDots][kSlices][kRows / 2];

// Slices take alternate bands of eight lines, which makes each wave's columns neighbours.
DEVICE constexpr int band_column(int slice, int half) { return (half * kSlices + slice) * 8; }

DEVICE void release_buffer(Shared& shared, int slot) {
  if (lane_index() >= kCluster) return;
  if constexpr (kCluster == 1) {
    arrive(&shared.buffer_ring.empty[slot]);
  } else {
    arrive_at(&shared.buffer_ring.empty[slot], lane_index());
  }
}

template <int kWidth>
DEVICE void multiply(const Stage& stage, Shared& shared, int consumer, BufferCursor& at,
                     Sums& sums) {
  constexpr int kPanelPieces = kDots * kColumns * kLinePieces;
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < step_count(stage); ++step) {
    const Buffer& buffer = shared.buffers[at.slot];
    const u64 weights =
        describe_operand(buffer.weights[0][0][consumer * kSlices * 64], kSlices * kBandBytes);
    const u64 inputs = describe_operand(buffer.inputs[0][0], kBandBytes);
    shared.buffer_ring.wait_full(at);
    if constexpr (kFence) show_copies_to_matrix_unit();
    begin_multiplies();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      const int panel = k / kLineElements;
      const int piece = k % kLineElements / kPieceElements;
#pragma unroll
      for (int i = 0; i < kDots * kSlices; ++i) {
        const int line = i / kSlices * kColumns + i % kSlices * 8;
        multiply_async<kFormat, kWidth>(
            sums[i / kSlices][i % kSlices],
            weights + (panel * kPanelPieces + line * kLinePieces + piece),
            inputs + (panel * kRows * kLinePieces + piece), step > 0 || k > 0);
      }
    }
    commit_multiplies();
    wait_for_multiplies<1>();
    if (step > 0) release_buffer(shared, previous);
    previous = at.slot;
    at.advance();
  }
  wait_for_multiplies<0>();
  release_buffer(shared, previous);
#pragma unroll
  for (int i = 0; i < kDots * kSlices * kWidth / 2; ++i) {
    const int part = i / (kWidth / 2);
    pin(sums[part / kSlices][part % kSlices][i % (kWidth / 2)]);
  }
}

// Runs the narrowest of the schedule's widths that holds `rows`.
template <int kIndex = 0>
DEVICE void multiply_rows(const Stage& stage, Shared& shared, int consumer, int rows,
                          BufferCursor& at, Sums& sums) {
  constexpr int kWidth = kWidths[kIndex];
  if constexpr (kWidth < kRows) {
    if (rows > kWidth) return multiply_rows<kIndex + 1>(stage, shared, consumer, rows, at, sums);
  }
  multiply<kWidth>(stage, shared, consumer, at, sums);
}

// Finishes rows [8 * first_octet, 8 * first_octet + 16) of a wave's columns. The sums lie with rows
// across lanes, so 16-bit results are transposed through shared memory and stored as whole pieces.
DEVICE void finish_rows(const Stage& stage, const Plan& plan, int rows, int first_column,
                        int first_octet, const Sums& sums, Piece* staging) {
  const int lane = lane_index();
  const auto swizzle = [](int piece) { return piece ^ (piece / 8 % kWavePieces); };
  // Shared memory is slow while another warpgroup multiplies, so all reads of the plan go first.
  const auto own_place = [&](int i) { return (first_octet + i / 2) * 8 + lane % 4 * 2 + i % 2; };
  const auto stored_place = [&](int i) {
    return first_octet * 8 + (lane + i * kWave) / kWavePieces;
  };
  Stage::Row own_rows[4];
  int stored_rows[kSlices];
#pragma unroll
  for (int i = 0; i < 4; ++i) own_rows[i] = plan.rows[own_place(i)];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) stored_rows[i] = plan.rows[stored_place(i)].index;

#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int octet = first_octet + i / 2;
      const int column = first_column + band_column(slice, i % 2) + lane / 4;
      Result results[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int place = own_place(i / 2 * 2 + odd);
        const int sum = 4 * octet + 2 * (i % 2) + odd;
        const Stage::Row& row = own_rows[i / 2 * 2 + odd];
        results[odd] = stage.finish(row, minimum(column, stage.columns() - 1), sums[0][slice][sum],
                                    sums[kDots - 1][slice][sum]);
        if (!kOutputAligned && place < rows && column < stage.columns()) {
          stage.output(row.index)[column * stage.output_step()] = narrow(results[odd]);
        }
      }
      pairs[i] = narrow_pair(results[0], results[1]);
    }
    if constexpr (kOutputAligned) {
      const int row = lane / 16 * 8 + lane % 8;
      const int piece = band_column(slice, lane / 8 % 2) / kPieceElements;
      store_matrices_transposed(&staging[swizzle(row * kWavePieces + piece)], pairs);
    }
  }
  if constexpr (kOutputAligned) {
    wave_barrier();
    Piece pieces[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) pieces[i] = staging[swizzle(lane + i * kWave)];
    wave_barrier();
    const int column = first_column + lane % kWavePieces * kPieceElements;
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      Piece* place = reinterpret_cast<Piece*>(stage.output(stored_rows[i]) + column);
      if (stored_place(i) < rows && column < stage.columns()) *place = pieces[i];
    }
  }
}

DEVICE void consume(const Stage& stage, Shared& shared, int wave) {
  BufferCursor at;
  Sums sums = {};
  for_each_plan(shared, [&](const Plan& plan) {
    // Through a shuffle, the compiler knows that the whole wave branches alike.
    const int rows = shuffle(plan.tile.rows, 0);
    const int first_column = plan.tile.column + wave * kWavePieces * kPieceElements;
    multiply_rows(stage, shared, wave / 4, rows, at, sums);
#pragma unroll
    for (int octet = 0; octet < kRows / 8; octet += 2) {
      if (octet * 8 >= rows) break;
      finish_rows(stage, plan, rows, first_column, octet, sums, shared.staging[wave]);
    }
  });
}

DEVICE void run(const Stage& stage) {
  Shared& shared = shared_memory<Shared>();
  const int wave = shuffle(thread_index() / kWave, 0);
  if (thread_index() == 0) {
    shared.buffer_ring.init(1 + kGatherThreads, kConsumerWaves * kCluster);
    shared.plan_ring.init(kWave, 1 + kGatherThreads + kConsumers * kGroupThreads);
    publish_barriers();
    for (int dot = 0; dot < kDots; ++dot) prefetch_map(stage.weight_map(dot));
  }
  if constexpr (kCluster > 1) {
    cluster_barrier();
  } else {
    block_barrier();
  }
  // Early, plans and weights don't wait for the step that makes the inputs.
  if (!kEarly || wave >= 2) {
    wait_for_predecessor();
    release_successor();
  }

  if (wave < 4) {
    if constexpr (kConsumerRegisters > 0) shrink_registers<kProducerRegisters>();
    if (wave == 0) {
      plan_tiles(stage, shared);
    } else if (wave >= 2) {
      gather_inputs(stage, shared);
    } else if (lane_index() == 0) {
      copy_weights(stage, shared);
    }
  } else {
    if constexpr (kConsumerRegisters > 0) grow_registers<kConsumerRegisters>();
    consume(stage, shared, wave - 4);
  }
  // A block's barriers must outlive the other blocks' arrivals at them.
  if constexpr (kCluster > 1) cluster_barrier();
}
