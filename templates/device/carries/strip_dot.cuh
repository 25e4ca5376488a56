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
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile& /*tile*/,
                      Intake<Config>& intake, Shared&, typename Atom::Sums& sums) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, intake.at.advance()) {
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
        // Once this step's first products are under way, those of the last have ended. A wave
        // issues little ahead of the matrix unit, so at the step's end would be late.
        if (k == 0) {
          commit_multiplies();
          wait_for_multiplies<1>();
          if (step > 0) intake.release(previous);
          begin_multiplies();
        }
      }
      commit_multiplies();
      previous = intake.at.slot;
    }
    intake.end_turn();
    wait_for_multiplies<0>();
#pragma unroll
    for (int part = 0; part < Atom::kParts; ++part) Atom::template pin_sums<kWidth>(sums[part]);
    if constexpr (!Config::Sink::kBorrowsBuffer) intake.release(previous);
    return previous;
  }
};
