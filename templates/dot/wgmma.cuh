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
constexpr int kGatherUnit = kWave;  // Rows are planned and copied in multiples of this.
constexpr int kConsumerWaves = kConsumers * 4;
constexpr int kLinePieces = 8;  // The swizzle fixes a line in shared memory at 128 bytes.
constexpr int kLineElements = kLinePieces * kPieceElements;
constexpr int kPanels = kDepth / kLineElements;
constexpr int kBandBytes = 8 * kLinePieces * sizeof(Piece);
constexpr int kStepsToPlan = 512 / kDepth;  // They last about as long as planning a tile does.
static_assert(kColumns == kConsumers * kSlices * 64 && kRows % 16 == 0);

struct Buffer {
  Piece weights[kPanels][kDots][kColumns][kLinePieces];
  Piece inputs[kPanels][kRows][kLinePieces];
};

struct Plan {
  const u16* inputs[kRows];
  Stage::Row rows[kRows];  // Up to a multiple of kGatherUnit, the last row repeats.
  Tile tile;
  int has_zeros;    // An input is null.
  int number;       // Of the tile, as the cluster's first block claimed it.
  Barrier claimed;  // `number` has arrived.
  Barrier ending;   // The loads are nearly all on their way.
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
using PlanCursor = Ring<kPlans>::Cursor;

struct Shared {
  Buffer buffers[kBuffers];
  Plan plans[kPlans];
  Ring<kBuffers> buffer_ring;
  Ring<kPlans> plan_ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE int cluster_rank() { return u32(block_index()) % kCluster; }

// Blocks that claim each tile just before they need it start tiles in order, so those that share
// rows or weights read them at about the same time.
DEVICE int claim_tile(const Stage& stage, Plan& plan, int lap) {
  int number = 0;
  if (lane_index() == 0 && cluster_rank() == 0) {
    number = block_count() / kCluster + global_increment(stage.claims());
    if constexpr (kCluster > 1) send_to(&plan.number, number, &plan.claimed, 1);
  } else if (lane_index() == 0) {
    arrive_expecting(&plan.claimed, sizeof(int));
    wait_for_phase(&plan.claimed, lap);
    number = plan.number;
  }
  return shuffle(number, 0);
}

DEVICE void plan_tiles(const Stage& stage, Shared& shared) {
  const TileWalk walk(stage);
  PlanCursor at;
  for (int number = block_index() / kCluster;;) {
    int first = 0;
    const Tile tile = walk.find(number, cluster_rank(), first);
    Plan& plan = shared.plans[at.slot];
    bool has_zeros = false;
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
        if (place >= kRows || i * kWave >= tile.rows) break;
        const u16* input = stage.input(rows[i]);
        has_zeros |= !input;
        plan.inputs[place] = input;
        plan.rows[place] = stage.row(rows[i]);
      }
    }
    has_zeros = lanes_where(has_zeros) != 0;
    if (lane_index() == 0) {
      plan.tile = tile;
      plan.has_zeros = has_zeros;
    }
    arrive(&shared.plan_ring.full[at.slot]);
    if (tile.rows < 0) return;

    const PlanCursor done = at;
    at.advance();
    shared.plan_ring.wait_empty(at);
    if constexpr (kClaims) {
      wait_for_phase(&plan.ending, done.lap);
      number = claim_tile(stage, plan, done.lap);
    } else {
      number += block_count() / kCluster;
    }
  }
}

// Calls `work` on each of the block's plans in turn.
template <typename Work>
DEVICE void for_each_plan(Shared& shared, Work work) {
  for (PlanCursor at;; at.advance()) {
    shared.plan_ring.wait_full(at);
    const Plan& plan = shared.plans[at.slot];
    if (plan.tile.rows < 0) return;
    work(plan, at);
    arrive(&shared.plan_ring.empty[at.slot]);
  }
}

// One thread calls it. The bucket past the last group lies outside the map, and so reads zeros.
DEVICE void copy_weights(const Stage& stage, Shared& shared) {
  const u64 policy = cache_policy(kEvictWeights);
  const int own_lines = cluster_rank() * (kColumns / kCluster);
  BufferCursor at;
  for_each_plan(shared, [&](const Plan& plan, PlanCursor plan_at) {
    const Tile tile = plan.tile;
#pragma unroll 1
    for (int step = 0; step < step_count(stage); ++step, at.advance()) {
      shared.buffer_ring.wait_empty(at);
      if (kClaims && step == maximum(step_count(stage) - kStepsToPlan, 0)) {
        arrive(&shared.plans[plan_at.slot].ending);
      }
      fence_shared_memory();  // An epilogue may have used the buffer.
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

// A gathering thread copies the same piece of every eighth row.
DEVICE int gathered_piece() { return u32(thread_index()) % kLinePieces; }
DEVICE int gathered_row(int octet) {
  return octet * 8 + u32(thread_index()) % kGatherThreads / kLinePieces;
}

DEVICE Piece* gathered_place(Buffer& buffer, int panel, int octet) {
  return &buffer.inputs[panel][gathered_row(octet)][gathered_piece() ^ gathered_row(0)];
}

// Two waves keep up with the matrix unit only if a copy is one instruction. So a run of steps
// shares its addresses and differs in constant offsets, and no copy has a condition of its own.
DEVICE void gather_tile(const Stage& stage, Shared& shared, const Plan& plan, int rows,
                        BufferCursor& at) {
  constexpr int kRun = 256 / kDepth;
#pragma unroll 1
  for (int first = 0; first < step_count(stage); first += kRun) {
    const int k = first * kDepth + gathered_piece() * kPieceElements;
    const u16* starts[kRows / 8];
#pragma unroll
    for (int octet = 0; octet < kRows / 8; ++octet) {
      starts[octet] = advance(plan.inputs[gathered_row(octet)], k);
    }
#pragma unroll
    for (int step = 0; step < kRun; ++step, at.advance()) {
      if (first + step >= step_count(stage)) break;
      shared.buffer_ring.wait_empty(at);
#pragma unroll
      for (int i = 0; i < kRows / 8 * kPanels; ++i) {
        const int octet = i / kPanels;
        const int offset = step * kDepth + i % kPanels * kLineElements;
        if (i % (kGatherUnit / 8 * kPanels) == 0 && octet * 8 >= rows) break;
        copy_async(gathered_place(shared.buffers[at.slot], i % kPanels, octet),
                   starts[octet] + offset, 2 * piece_length(stage, k + offset));
      }
      arrive_after_copies(&shared.buffer_ring.full[at.slot]);
    }
  }
}

// The same for the rare tile with a row that is out of range, and so reads zeros.
DEVICE void gather_tile_with_zeros(const Stage& stage, Shared& shared, const Plan& plan, int rows,
                                   BufferCursor& at) {
#pragma unroll 1
  for (int step = 0; step < step_count(stage); ++step, at.advance()) {
    shared.buffer_ring.wait_empty(at);
#pragma unroll 1
    for (int i = 0; i < ceil_div(rows, 8) * kPanels; ++i) {
      const u16* start = plan.inputs[gathered_row(i / kPanels)];
      const int k = step * kDepth + i % kPanels * kLineElements + gathered_piece() * kPieceElements;
      copy_async(gathered_place(shared.buffers[at.slot], i % kPanels, i / kPanels),
                 advance(start, k), start ? 2 * piece_length(stage, k) : 0);
    }
    arrive_after_copies(&shared.buffer_ring.full[at.slot]);
  }
}

DEVICE void gather_inputs(const Stage& stage, Shared& shared) {
  BufferCursor at;
  for_each_plan(shared, [&](const Plan& plan, PlanCursor) {
    const int rows = shuffle(plan.tile.rows, 0);
    if (shuffle(plan.has_zeros, 0)) {
      gather_tile_with_zeros(stage, shared, plan, rows, at);
    } else {
      gather_tile(stage, shared, plan, rows, at);
    }
  });
  commit_copies();
  wait_for_copies<0>();
}

// Lane 4l + r of a wave holds sums[dot][slice][4 * octet + 2 * half + odd] for row
// 8 * octet + 2r + odd, and for line l of a band of eight.
using Sums = float[kDots][kSlices][kRows / 2];

// Which of its consumer's bands that is.
DEVICE int band(int wave, int slice, int half) { return slice * 8 + wave % 4 * 2 + half; }

DEVICE void release_buffer(Shared& shared, int slot) {
  if (lane_index() >= kCluster) return;
  if constexpr (kCluster == 1) {
    arrive(&shared.buffer_ring.empty[slot]);
  } else {
    arrive_at(&shared.buffer_ring.empty[slot], lane_index());
  }
}

// Returns the slot of the last buffer, which it doesn't release.
template <int kWidth>
DEVICE int multiply(const Stage& stage, Shared& shared, int consumer, BufferCursor& at,
                    Sums& sums) {
  constexpr int kPanelPieces = kDots * kColumns * kLinePieces;
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < step_count(stage); ++step) {
    const Buffer& buffer = shared.buffers[at.slot];
    const u64 weights = describe_operand(buffer.weights[0][0][consumer * kSlices * 64], kBandBytes);
    const u64 inputs = describe_operand(buffer.inputs[0][0], kBandBytes);
    shared.buffer_ring.wait_full(at);
    fence_shared_memory();
    begin_multiplies();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      const int panel = k / kLineElements;
      const int piece = k % kLineElements / kPieceElements;
#pragma unroll
      for (int i = 0; i < kDots * kSlices; ++i) {
        const int line = i / kSlices * kColumns + i % kSlices * 64;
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
#pragma unroll
  for (int i = 0; i < kDots * kSlices * kWidth / 2; ++i) {
    const int part = i / (kWidth / 2);
    pin(sums[part / kSlices][part % kSlices][i % (kWidth / 2)]);
  }
  return previous;
}

// Runs the narrowest of the schedule's widths that holds `rows`.
template <int kIndex = 0>
DEVICE int multiply_rows(const Stage& stage, Shared& shared, int consumer, int rows,
                         BufferCursor& at, Sums& sums) {
  constexpr int kWidth = kWidths[kIndex];
  if constexpr (kWidth < kRows) {
    if (rows > kWidth) return multiply_rows<kIndex + 1>(stage, shared, consumer, rows, at, sums);
  }
  return multiply<kWidth>(stage, shared, consumer, at, sums);
}

// A consumer's sums lie with rows across lanes. So it transposes 16-bit results through shared
// memory, a batch of rows at a time, and stores whole lines of the cache.
class Epilogue {
 public:
  // `staging` is the consumer's own weights in the last buffer, which no one else reads.
  DEVICE Epilogue(const Stage& stage, const Plan& plan, int rows, int wave, Piece* staging)
      : stage_(stage), plan_(plan), rows_(rows), wave_(wave), staging_(staging) {}

  DEVICE void run(const Sums& sums) const {
#pragma unroll
    for (int first = 0; first < kRows; first += kBatch) {
      if (first >= rows_) break;
      if constexpr (kOutputAligned) group_barrier(wave_ / 4);
#pragma unroll
      for (int row = first; row < minimum(first + kBatch, kRows); row += 16) {
        if (row >= rows_) break;
        finish(row, sums);
      }
      if constexpr (kOutputAligned) {
        group_barrier(wave_ / 4);
        store(first);
      }
    }
  }

 private:
  static constexpr int kBatch = 64;
  static constexpr int kRowPieces = kSlices * kLinePieces;

  DEVICE int first_column() const {
    return plan_.tile.column + wave_ / 4 * kRowPieces * kPieceElements;
  }

  DEVICE Piece* staged(int row, int piece) const {
    return &staging_[u32(row) % kBatch * kRowPieces + (piece ^ (row & 7))];
  }

  // Sixteen rows of this wave's columns.
  DEVICE void finish(int first, const Sums& sums) const {
    const int lane = lane_index();
    const auto own_row = [&](int i) { return first + i / 2 * 8 + lane % 4 * 2 + i % 2; };
    Stage::Row values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = plan_.rows[own_row(i)];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first_column() + band(wave_, slice, i % 2) * 8 + lane / 4;
        Result results[2];
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const int own = i / 2 * 2 + odd;
          const int sum = first / 2 + 2 * i + odd;
          results[odd] = stage_.finish(values[own], minimum(column, stage_.columns() - 1),
                                       sums[0][slice][sum], sums[kDots - 1][slice][sum]);
          if (!kOutputAligned && own_row(own) < rows_ && column < stage_.columns()) {
            stage_.output(values[own].index)[column * stage_.output_step()] = narrow(results[odd]);
          }
        }
        pairs[i] = narrow_pair(results[0], results[1]);
      }
      if constexpr (kOutputAligned) {
        store_matrices_transposed(
            staged(first + lane / 16 * 8 + lane % 8, band(wave_, slice, lane / 8 % 2)), pairs);
      }
    }
  }

  DEVICE void store(int first) const {
    constexpr int kRowsPerPass = kGroupThreads / kRowPieces;
    constexpr int kPasses = 4;  // Their reads go together, to wait for shared memory once.
    const int piece = u32(thread_index()) % kRowPieces;
    const int own_row = u32(thread_index()) % kGroupThreads / kRowPieces;
    const int column = first_column() + piece * kPieceElements;
    const int end = minimum(first + kBatch, kRows);
#pragma unroll
    for (int row = first; row < end; row += kPasses * kRowsPerPass) {
      if (row >= rows_) break;
      const int passes = minimum(kPasses, (end - row) / kRowsPerPass);
      Piece pieces[kPasses];
      int indices[kPasses];
#pragma unroll
      for (int i = 0; i < passes; ++i) {
        pieces[i] = *staged(row + i * kRowsPerPass + own_row, piece);
        indices[i] = plan_.rows[row + i * kRowsPerPass + own_row].index;
      }
#pragma unroll
      for (int i = 0; i < passes; ++i) {
        if (row + i * kRowsPerPass + own_row < rows_ && column < stage_.columns()) {
          *reinterpret_cast<Piece*>(stage_.output(indices[i]) + column) = pieces[i];
        }
      }
    }
  }

  const Stage& stage_;
  const Plan& plan_;
  int rows_;
  int wave_;
  Piece* staging_;
};

DEVICE void consume(const Stage& stage, Shared& shared, int wave) {
  BufferCursor at;
  Sums sums = {};
  for_each_plan(shared, [&](const Plan& plan, PlanCursor) {
    // Through a shuffle, the compiler knows that the whole wave branches alike.
    const int rows = shuffle(plan.tile.rows, 0);
    const int last = multiply_rows(stage, shared, wave / 4, rows, at, sums);
    Piece* staging = shared.buffers[last].weights[0][0][wave / 4 * kSlices * 64];
    Epilogue(stage, plan, rows, wave, staging).run(sums);
    wave_barrier();
    release_buffer(shared, last);
  });
}

DEVICE void run(const Stage& stage) {
  Shared& shared = shared_memory<Shared>();
  const int wave = shuffle(thread_index() / kWave, 0);
  if (thread_index() == 0) {
    shared.buffer_ring.init(1 + kGatherThreads, kConsumerWaves * kCluster);
    shared.plan_ring.init(kWave, 1 + kGatherThreads + kConsumers * kGroupThreads);
    for (Plan& plan : shared.plans) {
      init_barrier(&plan.claimed, 1);
      init_barrier(&plan.ending, 1);
    }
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
