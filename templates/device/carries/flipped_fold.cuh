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

  // As StripDot::multiply. A consumer with no rows only passes the buffers on.
  template <int kWidth>
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile& tile,
                      Intake<Config>& intake, Shared& legs, typename Atom::Sums& totals) {
#pragma unroll
    for (auto& part : totals) {
#pragma unroll
      for (float& total : part) total = 0;
    }
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, intake.at.advance()) {
      const int leg_step = u32(step) % Config::kLegSteps;
      if (leg_step == 0) legs.wait_full(at_);
      intake.buffers.wait_full(intake.at);
      if (atom.consumer_row() < tile.rows) {
        add_block(product, atom, intake, legs.slots[at_.slot], leg_step, totals);
      } else {
        wave_barrier();
        intake.release(intake.at.slot);
      }
      if (step + 1 == strip_steps<Config>(product) || leg_step + 1 == Config::kLegSteps) {
        arrive(&legs.empty[at_.slot]);
        at_.advance();
      }
    }
    return 0;
  }

 private:
  DEVICE static void add_block(const Product& product, const Atom& atom, Intake<Config>& intake,
                               Leg<Config>& leg, int leg_step, typename Atom::Sums& totals) {
    fence_inputs<Config>();
    const typename Product::RowScales rows[Fragment::kOwnRows] = {
        leg.of_row(leg_step, atom.row(0)), leg.of_row(leg_step, atom.row(1))};
#pragma unroll
    for (int part = 0; part < Atom::kParts; ++part) {
      const auto column_scales = [&](int fragment, int line) {
        return leg.runs[leg_step][Atom::column(Atom::slice_of(part), fragment, line) /
                                  Product::kScaleColumns];
      };
      typename Atom::PartSums dots;
      begin_multiplies();
      atom.start(intake.buffers.slots[intake.at.slot], part, dots);
      commit_multiplies();
      const auto first = column_scales(0, 0);
      wait_for_multiplies<0>();
#pragma unroll
      for (float& sum : dots) pin(sum);
      if (part + 1 == Atom::kParts) intake.release(intake.at.slot);
#pragma unroll
      for (int fragment = 0; fragment < Atom::kSliceFragments; ++fragment) {
        const int at = fragment * Fragment::kSums;
        add_scaled<Config>(
            product, totals[part] + at, dots + at, [&](int) { return Atom::dot_of(part); },
            [&](int row) { return rows[row]; },
            [&](int line) {
              return Product::kScaleColumns >= Atom::kSliceLines ? first
                                                                 : column_scales(fragment, line);
            });
      }
    }
  }

  Cursor<Config::kLegs> at_;
};
