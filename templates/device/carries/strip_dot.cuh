// The carry of a strip whose sums stay in the matrix unit along all of k.
#pragma once

#include "loops/strips.cuh"

template <typename Config>
class StripDot {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;

 public:
  struct Shared {
    DEVICE void init() {}
  };

  // The scout's side.
  struct Supplier {
    DEVICE void supply(const Product&, Ticket<Config>&, Shared&) {}
  };

  // Makes the sums of a strip, as `tile` describes it, for kWidth rows. Returns the slot of the
  // last buffer, which it has not released if the sink borrows it.
  template <int kWidth>
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile& tile,
                      Intake<Config>& intake, Shared&, typename Atom::Sums& sums) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, intake.at.advance()) {
      if constexpr (Product::kComputesWeights) {
        compute_step<kWidth>(product, atom, tile, intake, step, sums);
      } else {
        // Once this step's first products are under way, those of the last have ended.
        read_step<kWidth>(atom, intake, step, sums, [&] {
          if (step > 0) intake.release(previous);
        });
      }
      previous = intake.at.slot;
    }
    intake.end_turn();
    wait_for_multiplies<0>();
#pragma unroll
    for (int part = 0; part < Atom::kParts; ++part) Atom::template pin_sums<kWidth>(sums[part]);
    if constexpr (!Config::Sink::kBorrowsBuffer && !Product::kComputesWeights)
      intake.release(previous);
    return previous;
  }

 private:
  template <int kWidth, typename Release>
  DEVICE static void read_step(const Atom& atom, Intake<Config>& intake, int step,
                               typename Atom::Sums& sums, Release release) {
    const auto operands = atom.operands_in(intake.buffers.slots[intake.at.slot]);
    intake.buffers.wait_full(intake.at);
    fence_inputs<Config>();
    begin_multiplies();
#pragma unroll
    for (int k = 0; k < Config::kDepth; k += Atom::kDepth) {
#pragma unroll
      for (int part = 0; part < Atom::kParts; ++part) {
        Atom::template start<kWidth>(operands, part, k, sums[part], step > 0 || k > 0);
      }
      // A wave issues little ahead of the matrix unit, so at the step's end would be late.
      if (k == 0) {
        commit_multiplies();
        wait_for_multiplies<1>();
        release();
        begin_multiplies();
      }
    }
    commit_multiplies();
  }

  // The weights of Config::kBatch instructions on each part are computed while the batch before is
  // multiplied. If any were still in use after a step, ptxas would keep registers for those of
  // every width at once, run out, and make each instruction wait for the one before.
  template <int kWidth>
  DEVICE static void compute_step(const Product& product, const Atom& atom, const Tile& tile,
                                  Intake<Config>& intake, int step, typename Atom::Sums& sums) {
    constexpr int kBatch = Config::kBatch;
    const Buffer<Config>& buffer = intake.buffers.slots[intake.at.slot];
    const u64 inputs = describe_operand(buffer.inputs[0][0]);
    intake.buffers.wait_full(intake.at);
    fence_inputs<Config>();
    const typename Config::WeightFeed::template Share<Atom> own(
        {product, atom, tile, buffer.weights, step});
#pragma unroll
    for (int k = 0; k < Config::kDepth; k += kBatch * Atom::kDepth) {
      if (!Config::kWholeSteps && k >= product.depth() % Config::kDepth &&
          step == strip_steps<Config>(product) - 1) {
        break;
      }
      u32 weights[Atom::kParts][kBatch][4];
      own.template compute<true>(weights, k);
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
                                     sums[part], step > 0 || k > 0 || number > 0);
      }
      commit_multiplies();
      wait_for_multiplies<1>();
    }
    wait_for_multiplies<0>();
    intake.release(intake.at.slot);
  }
};
