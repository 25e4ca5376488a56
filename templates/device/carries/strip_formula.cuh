// StripDot, for weights that are computed. Those of Config::kBatch instructions on each part are
// computed while the batch before is multiplied.
#pragma once

#include "carries/strip_dot.cuh"

template <typename Config>
class StripFormula : public StripDot<Config> {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  using Share = typename Config::WeightFeed::template Share<Atom>;
  static constexpr int kBatchDepth = Config::kBatch * Atom::kDepth;
  using Batch = u32[Atom::kParts][Config::kBatch][4];
  // A batch's registers are read until it has ended, so the next one needs others.
  static_assert(Config::kDepth % (2 * kBatchDepth) == 0);

 public:
  // No instruction is under way from one turn of the loop to the next. Otherwise ptxas would keep
  // registers for those of every width at once, run out, and make each wait for the one before. It
  // does the same if a branch skips some, so a partial step has code of its own.
  template <int kWidth>
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile& tile,
                      Intake<Config>& intake, typename StripDot<Config>::Shared&,
                      typename Atom::Sums& sums) {
    const int steps = strip_steps<Config>(product);
    const int whole_steps = product.depth() / Config::kDepth;
    Batch batches[2];
    u32 odd_runs = begin(product, atom, tile, intake, 0, batches[0]);
    const auto take = [&](int step, int depth, bool has_next) __attribute__((always_inline)) {
      const Buffer<Config>& buffer = intake.buffers.slots[intake.at.slot];
      const u64 inputs = describe_operand(buffer.inputs[0][0]);
      const Share own({product, atom, tile, buffer.weights, step}, odd_runs);
      start<kWidth>(batches[0], inputs, 0, sums, step > 0);
#pragma unroll
      for (int k = kBatchDepth; k < Config::kDepth; k += kBatchDepth) {
        if (k >= depth) break;
        Batch& weights = batches[k / kBatchDepth % 2];
        own.template compute<true>(weights, k);
        start<kWidth>(weights, inputs, k, sums, true);
        wait_for_multiplies<1>();
      }
      const int slot = intake.at.slot;
      intake.at.advance();
      if (has_next) odd_runs = begin(product, atom, tile, intake, step + 1, batches[0]);
      wait_for_multiplies<0>();
      intake.release(slot);
    };
#pragma unroll 1
    for (int step = 0; step < whole_steps; ++step) take(step, Config::kDepth, step + 1 < steps);
    if constexpr (!Config::kWholeSteps) take(whole_steps, product.depth() % Config::kDepth, false);
    intake.end_turn();
#pragma unroll
    for (int part = 0; part < Atom::kParts; ++part) Atom::template pin_sums<kWidth>(sums[part]);
    return 0;  // No sink borrows such a buffer.
  }

 private:
  // Waits for a step, computes its first batch, and returns its odd runs.
  DEVICE static u32 begin(const Product& product, const Atom& atom, const Tile& tile,
                          Intake<Config>& intake, int step, Batch& first) {
    intake.buffers.wait_full(intake.at);
    fence_inputs<Config>();
    const Share own({product, atom, tile, intake.buffers.slots[intake.at.slot].weights, step});
    own.template compute<true>(first, 0);
    return own.odd_runs();
  }

  template <int kWidth>
  DEVICE static void start(Batch& weights, u64 inputs, int k, typename Atom::Sums& sums,
                           bool adds) {
    constexpr int kBatch = Config::kBatch;
#pragma unroll
    for (int i = 0; i < Atom::kParts * kBatch * 4; ++i) {
      pin(weights[i / 4 / kBatch][i / 4 % kBatch][i % 4]);
    }
    begin_multiplies();
#pragma unroll
    for (int i = 0; i < kBatch * Atom::kParts; ++i) {
      const int number = i / Atom::kParts;
      const int part = i % Atom::kParts;
      Atom::template start<kWidth>(weights[part][number], inputs, k + number * Atom::kDepth,
                                   sums[part], adds || number > 0);
    }
    commit_multiplies();
  }
};
