// The main loop of attention by wgmma. Blocks are persistent. The last warpgroup of each supplies
// the others, which have 64 rows each.
//
// A wave is held up while it starts products whose operands are in its registers, so its other work
// stands among them: a block's weights among the next one's scores, and that one's exponents among
// the values.
#pragma once

#include "attention/supply.cuh"
#include "attention/totals.cuh"
#include "attention/wgmma.cuh"

template <typename Config>
class AttentionPipeline {
  using Product = ProductOf<Config>;
  using Row = typename Product::Row;
  using Atom = typename Config::Atom;
  using Products = ByWarpgroup<Config>;
  using Sink = TotalsSink<Config>;
  using Queries = typename Atom::Left[Product::kDepth / 16];
  using Scores = typename Softmax<Config>::Scores;
  static constexpr int kPairs = Supplies<Config>::kPairs;
  static constexpr int kWaves = Config::kWaves;
  static constexpr int kTeamRows = kTeamWaves * 16;
  static constexpr int kBufferPieces = sizeof(typename PagedFeed<Config>::Buffer) / sizeof(Piece);
  static constexpr int kOnesPieces = 16 * Lines::kStripPieces;
  static_assert(kOnesPieces == kTeamSize);

  // The ones must follow the buffers, and both must start where the swizzle's pattern does.
  struct Shared {
    Supplies<Config> supplies;
    bool has_non_finite[kPairs][kWaves];
    alignas(1024) Piece ones[kOnesPieces + Sink::Columns::kBytes / sizeof(Piece)];  // Then totals.
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  // The block whose turn it is.
  struct Front {
    Scores scores;
    int slot;
    bool has_scores = false;

    // Frees the scores' registers too.
    DEVICE void forget() {
      has_scores = false;
#pragma unroll
      for (auto& square : scores) square = {};
    }
  };

 public:
  DEVICE static void run(const Product& product) {
    Shared& shared = shared_memory<Shared>();
    const int wave = shuffle(thread_index() / kWave, 0);
    if (thread_index() == 0) {
      shared.supplies.pairs.init(kTeamSize, kWaves);
      shared.supplies.shares.init(1, kWaves);
    }
    constexpr u32 kOnes = Softmax<Config>::kOnes;
    if (thread_index() < kOnesPieces) shared.ones[thread_index()] = {{kOnes, kOnes, kOnes, kOnes}};
    fence_shared_memory();
    block_barrier();
    take_turn();

    if (wave >= kWaves) {
      if constexpr (kWaves > kTeamWaves) shrink_registers<72>();
      Supplier<Config>(product, shared.supplies).run();
    } else {
      if constexpr (kWaves > kTeamWaves) grow_registers<216>();
      AttentionPipeline(product, shared, wave).take_shares();
    }
  }

 private:
  DEVICE AttentionPipeline(const Product& product, Shared& shared, int wave)
      : product_(product), shared_(shared), wave_(wave) {}

  DEVICE int team() const { return u32(wave_) / kTeamWaves; }
  DEVICE Lines lines(int slot, int buffer) const {
    return {shared_.supplies.pairs.slots[slot][buffer]};
  }

  // So many pieces into shared memory. Describing each anew would hold up the products.
  DEVICE u64 operand(u32 pieces) const {
    return first_operand_ >> 32 << 32 | u32(first_operand_) + pieces;
  }

  DEVICE void start_scores(const Queries& queries, Front& front) {
    front.slot = next_pair();
    Products::start_scores(front.scores, queries, operand(front.slot * 2 * kBufferPieces));
  }

  DEVICE void start_values(Softmax<Config>& softmax, int slot) const {
    Products::start_values(softmax, operand((slot * 2 + 1) * kBufferPieces),
                           operand(shared_.ones - lines(0, 0).start));
  }

  DEVICE int next_pair() {
    const int slot = pair_.slot;
    shared_.supplies.pairs.wait_full(pair_);
    fence_shared_memory();
    pair_.advance();
    return slot;
  }

  DEVICE static void release(Barrier* barrier) {
    wave_barrier();
    arrive_if(barrier, lane_index() == 0);
  }
  DEVICE void release_pair(int slot) const { release(&shared_.supplies.pairs.empty[slot]); }

  DEVICE void take_shares() {
    auto& shares = shared_.supplies.shares;
#pragma unroll 1
    for (Cursor<Supplies<Config>::kShares> at;; at.advance()) {
      shares.wait_full(at);
      const Share<Config>& share = shares.slots[at.slot];
      const int rows = shuffle(share.rows, 0);
      if (rows == 0) return;
      if (team() * kTeamRows < rows) {
        walk(share);
      } else {
        for (u64 left = share.blocks.of_first_lane().length() + 1; left > 0; --left)
          release_pair(next_pair());
      }
      release(&shares.empty[at.slot]);
    }
  }

  DEVICE void walk(const Share<Config>& share) {
    Row rows[Atom::kOwnRows];
#pragma unroll
    for (int row = 0; row < Atom::kOwnRows; ++row)
      rows[row] = share.row(product_, Sink::place(row));
    Sink sink(product_, share, rows, shared_.ones + kOnesPieces);

    Queries queries;
    const int slot = next_pair();
#pragma unroll
    for (int k = 0; k < Product::kDepth / 16; ++k)
      queries[k] = Atom::read_rows(lines(slot, team()), wave_ % kTeamWaves * 16, k * 16);
    release_pair(slot);

    const Range segments = share.segments.of_first_lane();
    const Range blocks = share.blocks.of_first_lane();
    const Range open = share.open.of_first_lane();
    Softmax<Config> softmax(product_, rows);
    Front front;
#pragma unroll 1
    for (i64 segment = segments.first; segment < segments.last; ++segment) {
      softmax.begin_segment();
      Range own = blocks.overlap(Range{segment, segment + 1}.scaled(Product::kSegmentBlocks));
#pragma unroll 1
      while (!own.is_empty()) {
        if (!front.has_scores) {
          start_scores(queries, front);
          Products::end_scores(front.scores);
        }
        const i64 block = own.first;
        if (open.has(block)) {
          const int count = int(minimum(minimum(own.last, open.last) - block, i64(1) << 30));
          own.first += count;
          add_open(softmax, queries, front, block, count, own.first < blocks.last);
        } else {
          add_masked(softmax, front, own.first++);
        }
      }
      const bool is_taken =
          segment + 1 < segments.last &&
          (segment == segments.first ? sink.template take_inner<true>(segment, softmax)
                                     : sink.template take_inner<false>(segment, softmax));
      if (!is_taken) sink.take(segment, softmax);
    }
    sink.finish();
  }

  // From `block` on, this many blocks that have no mask.
  DEVICE void add_open(Softmax<Config>& softmax, const Queries& queries, Front& front, i64 block,
                       int count, bool has_more) {
    Scores exponents;
    if (softmax.template find_bests<false>(front.scores, block)) softmax.move_peaks();
    softmax.find_exponents(front.scores, block, exponents);
    const auto weigh_and_advance = [&] {
      start_scores(queries, front);
      softmax.template find_weights<false>(exponents);
      Products::pin_values(softmax);
      Products::end_scores(front.scores);
    };

#pragma unroll 1
    for (int done = 1; done < count; ++done) {
      const int spent = front.slot;
      weigh_and_advance();
      start_values(softmax, spent);
      // It bets that no peak moves.
      const bool moves = softmax.template find_bests<false>(front.scores, block + done);
      softmax.find_exponents(front.scores, block + done, exponents);
      Products::pin_scores(exponents);
      if (moves) {
        Products::end_values(softmax);
        softmax.move_peaks();
        softmax.find_exponents(front.scores, block + done, exponents);
      }
      Products::end_values(softmax);
      release_pair(spent);
    }

    const int spent = front.slot;
    if (has_more) {
      weigh_and_advance();
      front.has_scores = true;
    } else {
      softmax.template find_weights<false>(exponents);
      front.forget();
    }
    start_values(softmax, spent);
    Products::end_values(softmax);
    release_pair(spent);
  }

  DEVICE void add_masked(Softmax<Config>& softmax, Front& front, i64 block) {
    const bool needs_care = has_non_finite(front.slot);
    softmax.template weigh<true>(front.scores, block);
    if (needs_care) {
      softmax.add_with_care(lines(front.slot, 1));
    } else {
      start_values(softmax, front.slot);
      Products::end_values(softmax);
    }
    release_pair(front.slot);
    front.forget();
  }

  // The warpgroup must agree on it, so each wave looks at a quarter of the values.
  DEVICE bool has_non_finite(int slot) const {
    bool* found = shared_.has_non_finite[slot];
    const bool own =
        Softmax<Config>::has_non_finite(lines(slot, 1), wave_ % kTeamWaves, kTeamWaves);
    if (lane_index() == 0) found[wave_] = own;
    team_barrier<kTeamSize>(team());
    return lanes_where(found[team() * kTeamWaves + lane_index() % kTeamWaves]) != 0;
  }

  const Product& product_;
  Shared& shared_;
  const int wave_;
  const u64 first_operand_ = describe_operand(lines(0, 0).start);
  Cursor<kPairs> pair_;
};
