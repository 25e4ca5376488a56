// The waves of wgmma.cuh that fill buffers.

constexpr int kStepsToPlan = 8 / kPanels;  // They last about as long as planning a tile does.

// Fetches one of a strip's kCluster parts, for kBlocks blocks. The bucket past the last group lies
// outside the map, and so reads zeros.
template <int kBlocks>
DEVICE void copy_part(const Stage& stage, int group, int column, int step, int part, Buffer& buffer,
                      Barrier* full) {
  const int line = part * (kStrip / kCluster);
#pragma unroll
  for (int dot = 0; dot < kDots; ++dot) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_box<kBlocks>(buffer.weights[panel][dot][line], stage.weight_map(dot),
                        step * kDepth + panel * kLineElements, column + line, group, full,
                        cache_policy(kEvictWeights));
    }
  }
}

// One thread calls it.
DEVICE void start_weights(const Stage& stage, Shared& shared, const Strip& strip, int step,
                          int slot) {
  const int steps = strip_steps(stage);
  if (kClaims && strip.number * steps + step == maximum(strip.count * steps - kStepsToPlan, 0)) {
    arrive(&strip.plan.ending);
  }
  Barrier* full = &shared.buffer_ring.full[slot];
  if constexpr (kPlainLoads) return arrive(full);
  const int column = strip.column();
  const int group = strip.plan.tile.group;
  const bool is_apart = kApartRows > 0 && strip.plan.is_apart;
  if constexpr (!kSpools) fence_shared_memory();  // An epilogue may have used the buffer.
  arrive_expecting(full, sizeof(Buffer::weights));
  if (is_apart) {
#pragma unroll
    for (int part = 0; part < kCluster; ++part) {
      copy_part<1>(stage, group, column, step, part, shared.buffers[slot], full);
    }
  } else {
    copy_part<kCluster>(stage, group, column, step, cluster_rank(), shared.buffers[slot], full);
  }
}

DEVICE void copy_weights(const Stage& stage, Shared& shared) {
  BufferCursor at;
  for_each_strip(stage, shared, [&](const Strip& strip) {
#pragma unroll 1
    for (int step = 0; step < strip_steps(stage); ++step, at.advance()) {
      shared.buffer_ring.wait_empty(at);
      start_weights(stage, shared, strip, step, at.slot);
    }
  });
}

// A gathering thread copies the same piece of every eighth row.
class Gatherer {
 public:
  DEVICE Gatherer(const Stage& stage, Shared& shared) : stage_(stage), shared_(shared) {}

  DEVICE void gather(const Strip& strip) {
    const int rows = shuffle(strip.plan.tile.rows, 0);
    const int steps = strip_steps(stage_);
    if constexpr (kPlainLoads) {
      load_plainly(strip, rows);
    } else if (kSpan > 1 && kBuffers % steps == 0 && strip.number * steps >= kBuffers) {
      keep(strip);
    } else if (shuffle(strip.plan.has_zeros, 0)) {
      copy_with_zeros(strip, rows);
    } else {
      copy(strip, rows);
    }
  }

 private:
  DEVICE static int own_piece() { return u32(thread_index()) % kLinePieces; }
  DEVICE static int own_row(int octet) {
    return octet * 8 + u32(thread_index()) % kGatherThreads / kLinePieces;
  }
  DEVICE static int own_k(int step, int panel) {
    return step * kDepth + panel * kLineElements + own_piece() * kPieceElements;
  }
  DEVICE static Piece* own_place(Piece (*lines)[kLinePieces], int octet) {
    return &lines[own_row(octet)][own_piece() ^ own_row(0)];
  }
  DEVICE Buffer& buffer() const { return shared_.buffers[at_.slot]; }
  DEVICE Barrier* full() const { return &shared_.buffer_ring.full[at_.slot]; }

  DEVICE void begin_step(const Strip& strip, int step) {
    shared_.buffer_ring.wait_empty(at_);
    if (kSpools && u32(thread_index()) % kGatherThreads == 0) {
      start_weights(stage_, shared_, strip, step, at_.slot);
    }
  }

  // Two waves keep up with the matrix unit only if a copy is one instruction. So a run of steps
  // shares its addresses and differs in constant offsets, and no copy has a condition of its own.
  DEVICE void copy(const Strip& strip, int rows) {
    constexpr int kRun = maximum(4 / kPanels, 1);
#pragma unroll 1
    for (int first = 0; first < strip_steps(stage_); first += kRun) {
      const int k = own_k(first, 0);
      const Element* starts[kRows / 8];
#pragma unroll
      for (int octet = 0; octet < kRows / 8; ++octet) {
        starts[octet] = advance(strip.plan.inputs[own_row(octet)], k);
      }
#pragma unroll
      for (int step = 0; step < kRun; ++step, at_.advance()) {
        if (first + step >= strip_steps(stage_)) break;
        begin_step(strip, first + step);
#pragma unroll
        for (int i = 0; i < kRows / 8 * kPanels; ++i) {
          const int octet = i / kPanels;
          const int offset = step * kDepth + i % kPanels * kLineElements;
          if (i % (kGatherUnit / 8 * kPanels) == 0 && octet * 8 >= rows) break;
          copy_async(own_place(buffer().inputs[i % kPanels], octet), starts[octet] + offset,
                     kElementBytes * piece_length(stage_, k + offset));
        }
        arrive_after_copies(full());
      }
    }
  }

  // The same for the rare tile with a row that is out of range, and so reads zeros.
  DEVICE void copy_with_zeros(const Strip& strip, int rows) {
#pragma unroll 1
    for (int step = 0; step < strip_steps(stage_); ++step, at_.advance()) {
      begin_step(strip, step);
#pragma unroll 1
      for (int i = 0; i < ceil_div(rows, 8) * kPanels; ++i) {
        const Element* start = strip.plan.inputs[own_row(i / kPanels)];
        const int k = own_k(step, i % kPanels);
        copy_async(own_place(buffer().inputs[i % kPanels], i / kPanels), advance(start, k),
                   start ? kElementBytes * piece_length(stage_, k) : 0);
      }
      arrive_after_copies(full());
    }
  }

  // Where the ring holds whole strips, each buffer still has its rows from the lap before.
  DEVICE void keep(const Strip& strip) {
#pragma unroll 1
    for (int step = 0; step < strip_steps(stage_); ++step, at_.advance()) {
      begin_step(strip, step);
      arrive(full());
    }
  }

  // Both operands, an element at a time, for layouts that no asynchronous copy can read.
  DEVICE void load_plainly(const Strip& strip, int rows) {
    const auto read = [&](const Element* start, i64 stride, int k) {
      return read_piece(advance(start, k * stride), stride, start ? stage_.depth() - k : 0);
    };
#pragma unroll 1
    for (int step = 0; step < strip_steps(stage_); ++step, at_.advance()) {
      begin_step(strip, step);
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        const int k = own_k(step, panel);
#pragma unroll 1
        for (int octet = 0; octet * 8 < rows; ++octet) {
          *own_place(buffer().inputs[panel], octet) =
              read(strip.plan.inputs[own_row(octet)], stage_.input_step(), k);
        }
#pragma unroll 1
        for (int i = 0; i < kStrip / 8 * kDots; ++i) {
          const int column = minimum(strip.column() + own_row(i / kDots), stage_.columns() - 1);
          *own_place(buffer().weights[panel][i % kDots], i / kDots) = read(
              stage_.weights(i % kDots, strip.plan.tile.group, column), stage_.weight_step(), k);
        }
      }
      fence_shared_memory();
      arrive(full());
    }
  }

  const Stage& stage_;
  Shared& shared_;
  BufferCursor at_;
};

DEVICE void gather_inputs(const Stage& stage, Shared& shared) {
  Gatherer gatherer(stage, shared);
  for_each_strip(stage, shared, [&](const Strip& strip) { gatherer.gather(strip); });
  commit_copies();
  wait_for_copies<0>();
}
