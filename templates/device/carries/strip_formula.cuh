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

 public:
  // No instruction is under way from one turn of the loop to the next. Otherwise ptxas would keep
  // registers for those of every width at once, run out, and make each wait for the one before.
  template <int kWidth>
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile& tile,
                      Intake<Config>& intake, typename StripDot<Config>::Shared&,
                      typename Atom::Sums& sums) {
    const int steps = strip_steps<Config>(product);
    Batch first;
    u32 odd_runs = begin(product, atom, tile, intake, 0, first);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Buffer<Config>& buffer = intake.buffers.slots[intake.at.slot];
      const u64 inputs = describe_operand(buffer.inputs[0][0]);
      const Share own({product, atom, tile, buffer.weights, step}, odd_runs);
      start<kWidth>(first, inputs, 0, sums, step > 0);
#pragma unroll
      for (int k = kBatchDepth; k < Config::kDepth; k += kBatchDepth) {
        if (!Config::kWholeSteps && k >= product.depth() % Config::kDepth && step == steps - 1) break;
        Batch weights;
        own.template compute<true>(weights, k);
        start<kWidth>(weights, inputs, k, sums, true);
        wait_for_multiplies<1>();
      }
      const int slot = intake.at.slot;
      intake.at.advance();
      if (step + 1 < steps) odd_runs = begin(product, atom, tile, intake, step + 1, first);
      wait_for_multiplies<0>();
      intake.release(slot);
    }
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
  DEVICE static void start(Batch& weights, u64 inputs, int k, typename Atom::Sums& sums, bool adds) {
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
