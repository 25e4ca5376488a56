// The carry of a strip under a fold. Each block's dot starts from zero, and is scaled and added
// outside the matrix unit. Meanwhile that works on the other consumer's block, and on the next part
// if there are registers for it.
#pragma once

#include "carries/scaling.cuh"
#include "feeds/scales.cuh"

template <typename Config>
class StripFold {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  using Fragment = typename Atom::Fragment;
  using LaneScales = typename Leg<Config>::LaneScales;
  static constexpr int kParts = Atom::kParts;
  static constexpr int kBatch = Config::kBatch;
  static constexpr int kInFlight = Config::kPartsInFlight;
  static constexpr int kHeldChunks = Config::kHeldChunks;

 public:
  using Shared = Legs<Config>;
  using Supplier = LegSupplier<Config>;

  // As StripDot::multiply.
  template <int kWidth>
  DEVICE int multiply(const Product& product, const Atom& atom, const Tile&, Intake<Config>& intake,
                      Shared& legs, typename Atom::Sums& totals) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (float& total : totals[part]) total = 0;
    }
    int slots[kBatch] = {};
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); step += kBatch) {
      const bool is_last = step + kBatch == strip_steps<Config>(product);
      const int leg_step = u32(step) % Config::kLegSteps;
      take_buffers(intake, slots);
      float dots[kInFlight][Atom::sum_count(kWidth)];
      BlockScales scales;
#pragma unroll
      for (int i = 0; i < kBatch * kParts; ++i) {
        if (i % kInFlight == 0) start_blocks<kWidth>(atom, intake.buffers, slots, i, dots);
        if (i == 0 && leg_step == 0) legs.wait_full(at_);
        load_scales<kWidth>(atom, legs.slots[at_.slot], leg_step + i / kParts, i % kParts, scales);
        if (kInFlight == 2 && i % 2 == 0) {
          wait_for_multiplies<1>();
        } else {
          wait_for_multiplies<0>();
        }
        Atom::template pin_sums<kWidth>(dots[i % kInFlight]);
        const bool is_borrowed =
            Config::Sink::kBorrowsBuffer && is_last && i + 1 == kBatch * kParts;
        if ((i + 1) % kParts == 0 && !is_borrowed) intake.release(slots[i / kParts]);
        add_block<kWidth>(product, i % kParts, dots[i % kInFlight], scales, totals[i % kParts]);
      }
      if (is_last || leg_step + kBatch == Config::kLegSteps) {
        arrive(&legs.empty[at_.slot]);
        at_.advance();
      }
    }
    return slots[kBatch - 1];
  }

 private:
  // Shared memory has little time to spare, so where registers hold all the rows' scales, a step's
  // parts share them.
  struct BlockScales {
    const LaneScales* chunks;
    LaneScales held[kHeldChunks];
    typename Product::ColumnScales lines[Fragment::kOwnLines];

    DEVICE LaneScales of_chunk(int chunk) const { return chunks[chunk * Fragment::kRowLanes]; }
  };

  DEVICE static void take_buffers(Intake<Config>& intake, int (&slots)[kBatch]) {
#pragma unroll
    for (int& slot : slots) {
      intake.buffers.wait_full(intake.at);
      slot = intake.at.slot;
      intake.at.advance();
    }
    fence_inputs<Config>();
  }

  // The parts of a batch's steps are numbered in a row.
  template <int kWidth, typename Dots>
  DEVICE static void start_blocks(const Atom& atom, const Buffers<Config>& buffers,
                                  const int (&slots)[kBatch], int first, Dots& dots) {
    begin_multiplies();
#pragma unroll
    for (int i = first; i < first + kInFlight; ++i) {
#pragma unroll
      for (int k = 0; k < Config::kDepth; k += Atom::kDepth) {
        Atom::template start<kWidth>(atom.operands_in(buffers.slots[slots[i / kParts]]), i % kParts,
                                     k, dots[i - first], k > 0);
      }
      if (kInFlight == 2 || i + 1 == first + kInFlight) commit_multiplies();
    }
  }

  template <int kWidth>
  DEVICE static void load_scales(const Atom& atom, const Leg<Config>& leg, int leg_step, int part,
                                 BlockScales& scales) {
#pragma unroll
    for (int line = 0; line < Fragment::kOwnLines; ++line) {
      const u32 column = atom.column(Atom::slice_of(part), line);
      // Where the lines have one value, the compiler shares its products with the rows' scales.
      scales.lines[line] = line > 0 && Product::kScaleColumns >= Fragment::kLines
                               ? scales.lines[0]
                               : leg.runs[leg_step][column / Product::kScaleColumns];
    }
    if (part > 0 && kHeldChunks * kChunkRows >= kWidth) return;
    scales.chunks = &leg.lanes[leg_step][0][Fragment::row_lane()];
#pragma unroll
    for (int chunk = 0; chunk < kHeldChunks && chunk * kChunkRows < kWidth; ++chunk) {
      scales.held[chunk] = scales.of_chunk(chunk);
    }
  }

  template <int kWidth>
  DEVICE static void add_block(const Product& product, int part, const float* dots,
                               const BlockScales& scales, float* totals) {
#pragma unroll
    for (int chunk = 0; chunk * kChunkRows < kWidth; ++chunk) {
      const LaneScales own = chunk < kHeldChunks ? scales.held[chunk] : scales.of_chunk(chunk);
#pragma unroll
      for (int band = 0; band < kChunkRows / Fragment::kRows; ++band) {
        const int first_row = chunk * kChunkRows + band * Fragment::kRows;
        if (first_row >= kWidth) break;
        const int first = Atom::sum_count(first_row);
        add_scaled<Config>(
            product, totals + first, dots + first, [&](int) { return Atom::dot_of(part); },
            [&](int row) { return own.rows[band * Fragment::kOwnRows + row]; },
            [&](int line) { return scales.lines[line]; });
      }
    }
  }

  Cursor<Config::kLegs> at_;
};
