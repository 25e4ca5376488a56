// The carry of a flipped strip under a fold. While one consumer scales a part's block and adds it,
// the matrix unit works for the other.
#pragma once

#include "carries/scaling.cuh"
#include "feeds/scales.cuh"

template <typename Config>
class FlippedFold {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  using Fragment = typename Atom::Fragment;

 public:
  using Shared = Legs<Config>;
  using Supplier = LegSupplier<Config>;

  // As StripDot::multiply.
  template <int kWidth>
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile& tile,
                      Intake<Config>& intake, Shared& legs, typename Atom::Sums& totals) {
#pragma unroll
    for (auto& part : totals) {
#pragma unroll
      for (float& total : part) total = 0;
    }
    const int steps = strip_steps<Config>(product);
    if (atom.consumer_row() >= tile.rows) {
      pass_on(steps, intake, legs);
      return 0;
    }
    // Between two products a consumer has time for little but its scaling. So it awaits each step
    // while the matrix unit still has the one before.
    Step next = await(atom, 0, intake, legs);
#pragma unroll 1
    for (int number = 0; number < steps; ++number) {
      const Step step = next;
      const int slot = intake.at.slot;
      const int leg = at_.slot;
      bool ends_leg = false;
#pragma unroll
      for (int part = 0; part < Atom::kParts; ++part) {
        typename Atom::PartSums dots;
        begin_multiplies();
        Atom::start(step.operands, part, dots);
        commit_multiplies();
        if (part + 1 == Atom::kParts) {
          ends_leg = leave(number, steps, intake);
          if (number + 1 < steps) next = await(atom, number + 1, intake, legs);
        }
        wait_for_multiplies<0>();
#pragma unroll
        for (float& sum : dots) pin(sum);
        if (part + 1 == Atom::kParts) intake.release(slot);
        add_part(product, step, part, dots, totals[part]);
      }
      if (ends_leg) arrive(&legs.empty[leg]);
    }
    return 0;
  }

 private:
  static constexpr bool kSharesScales = Product::kScaleColumns >= Atom::kSliceLines;

  // What a consumer needs of a step that has arrived.
  struct Step {
    typename Atom::Operands operands;
    typename Product::RowScales rows[Fragment::kOwnRows];
    typename Product::ColumnScales slices[Config::kSlices];  // If kSharesScales.
    const typename Product::ColumnScales* runs;
  };

  DEVICE void wait_for(int number, Intake<Config>& intake, Shared& legs) const {
    if (u32(number) % Config::kLegSteps == 0) legs.wait_full(at_);
    intake.buffers.wait_full(intake.at);
  }

  DEVICE Step await(const Atom& atom, int number, Intake<Config>& intake, Shared& legs) const {
    wait_for(number, intake, legs);
    fence_inputs<Config>();
    Leg<Config>& leg = legs.slots[at_.slot];
    const int leg_step = u32(number) % Config::kLegSteps;
    const typename Product::RowScales* own = &leg.of_row(leg_step, atom.row(0));
    Step step{atom.operands_in(intake.buffers.slots[intake.at.slot]),
              {own[0], own[Leg<Config>::kBandStep]},
              {},
              leg.runs[leg_step]};
#pragma unroll
    for (int slice = 0; slice < Config::kSlices; ++slice)
      step.slices[slice] = step.runs[slice * Atom::kSliceLines / Product::kScaleColumns];
    return step;
  }

  // Moves past a step, and tells whether that ends a leg.
  DEVICE bool leave(int number, int steps, Intake<Config>& intake) {
    intake.at.advance();
    const bool ends_leg = number + 1 == steps || u32(number + 1) % Config::kLegSteps == 0;
    if (ends_leg) at_.advance();
    return ends_leg;
  }

  // For a consumer with no rows.
  DEVICE void pass_on(int steps, Intake<Config>& intake, Shared& legs) {
#pragma unroll 1
    for (int number = 0; number < steps; ++number) {
      wait_for(number, intake, legs);
      wave_barrier();
      intake.release(intake.at.slot);
      const int leg = at_.slot;
      if (leave(number, steps, intake)) arrive(&legs.empty[leg]);
    }
  }

  DEVICE static void add_part(const Product& product, const Step& step, int part,
                              const typename Atom::PartSums& dots,
                              typename Atom::PartSums& totals) {
    const int slice = Atom::slice_of(part);
#pragma unroll
    for (int fragment = 0; fragment < Atom::kSliceFragments; ++fragment) {
      const int at = fragment * Fragment::kSums;
      add_scaled<Config>(
          product, totals + at, dots + at, [&](int) { return Atom::dot_of(part); },
          [&](int row) { return step.rows[row]; },
          [&](int line) {
            return kSharesScales
                       ? step.slices[slice]
                       : step.runs[Atom::column(slice, fragment, line) / Product::kScaleColumns];
          });
    }
  }

  Cursor<Config::kLegs> at_;
};
