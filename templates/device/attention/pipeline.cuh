// The main loop of attention by wgmma. Blocks are persistent. The last warpgroup of each supplies
// the others, which have 64 rows each. Between open blocks, the search for one's best score runs
// while the values of the one before are added. With Config::kLooksAhead, its weights are also
// found while the next one's scores are. With Config::kTakesTurns, two warpgroups start their
// products strictly by turns.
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
  static constexpr int kOnesPieces = 16 * Lines::kStripPieces;
  static_assert(kOnesPieces == kTeamSize);

  // The ones must follow the buffers, and both must start where the swizzle's pattern does.
  struct Shared {
    Supplies<Config> supplies;
    Barrier turns[2];
    bool has_non_finite[kPairs][kWaves];
    alignas(1024) Piece ones[kOnesPieces + Sink::Columns::kBytes / sizeof(Piece)];  // Then totals.
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

 public:
  DEVICE static void run(const Product& product) {
    Shared& shared = shared_memory<Shared>();
    const int wave = shuffle(thread_index() / kWave, 0);
    if (thread_index() == 0) {
      shared.supplies.pairs.init(kTeamSize, kWaves);
      shared.supplies.shares.init(1, kWaves);
      for (Barrier& turn : shared.turns) init_barrier(&turn, kTeamWaves);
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

  DEVICE int next_pair() {
    const int slot = pair_.slot;
    shared_.supplies.pairs.wait_full(pair_);
    fence_shared_memory();
    pair_.advance();
    return slot;
  }

  DEVICE static void release(Barrier* barrier) {
    wave_barrier();
    if (lane_index() == 0) arrive(barrier);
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
      takes_turns_ = Config::kTakesTurns && rows > kTeamRows;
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
#pragma unroll 1
    for (i64 segment = segments.first; segment < segments.last; ++segment) {
      Softmax<Config> softmax(product_, rows);
      Range own = blocks.overlap(Range{segment, segment + 1}.scaled(Product::kSegmentBlocks));
#pragma unroll 1
      while (!own.is_empty()) {
        const i64 end = open.has(own.first) ? minimum(own.last, open.last) : own.first;
        const int count = int(minimum(end - own.first, i64(1) << 30));
        add_blocks(softmax, queries, own.first, count);
        own.first += maximum(count, 1);
      }
      sink.take(segment, softmax);
    }
    sink.finish();
  }

  // From `block` on, this many open ones, or else one that has a mask.
  DEVICE void add_blocks(Softmax<Config>& softmax, const Queries& queries, i64 block, int open) {
    Scores scores;
    int slot = next_pair();
    Products::start_scores(scores, queries, lines(slot, 0));
    const bool needs_care = open == 0 && has_non_finite(slot);
    wait_for_multiplies<0>();
    Products::pin_scores(scores);
    softmax.meet(scores, block, open > 0);

#pragma unroll 1
    for (int done = 1; done < open; ++done, ++block) {
      Scores held;
#pragma unroll
      for (int square = 0; square < kBlockKeys / 16; ++square) held[square] = scores[square];
      if constexpr (!Config::kLooksAhead) softmax.template find_weights<false>(held, block);
      const int next = next_pair();
      if (takes_turns_) wait_for_phase(&shared_.turns[team()], (turns_++ + team() + 1) % 2);
      Products::start_scores(scores, queries, lines(next, 0));
      if constexpr (Config::kLooksAhead) softmax.template find_weights<false>(held, block);
      Products::start_values(softmax, lines(slot, 1), shared_.ones);
      if (takes_turns_) release(&shared_.turns[1 - team()]);
      wait_for_multiplies<1>();
      Products::pin_scores(scores);
      // The assembler would lift a wait above the search, if no branch lay between them.
      if (softmax.template find_bests<false>(scores, block + 1)) {
        Products::end_values(softmax);
        softmax.move_peaks();
      }
      Products::end_values(softmax);
      release_pair(slot);
      slot = next;
    }

    softmax.weigh(scores, block, open > 0);
    if (needs_care) {
      softmax.add_with_care(lines(slot, 1));
    } else {
      Products::start_values(softmax, lines(slot, 1), shared_.ones);
      Products::end_values(softmax);
    }
    release_pair(slot);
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
  Cursor<kPairs> pair_;
  bool takes_turns_ = false;  // Not where the second warpgroup has no rows.
  u32 turns_ = 0;
};
