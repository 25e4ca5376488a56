// wgmma on sm_90a with its operands flipped. Each consumer's 64 rows take the fixed side, and 128
// weight lines the other. A lane then holds only two rows, so a fold needs few scales.
#pragma once

#include "atoms/fragment.cuh"
#include "loops/strips.cuh"

// An object of it is one wave's view. The four waves of a consumer each hold 16 of its rows.
template <typename Config>
class FlippedAtom {
 public:
  using Fragment = FlippedFragment;
  using Product = ProductOf<Config>;
  static constexpr int kConsumerRows = kGroupWaves * Fragment::kRows;
  static constexpr int kSliceLines = 128;
  static constexpr int kSliceFragments = kSliceLines / Fragment::kLines;
  static constexpr int kDepth = 2 * Product::kPieceElements;
  // A part is what one instruction multiplies: one dot's slice.
  static constexpr int kParts = Product::kDots * Config::kSlices;
  static_assert(Config::kRows == Config::kConsumers * kConsumerRows);

  using PartSums = float[kSliceFragments * Fragment::kSums];
  using Sums = PartSums[kParts];

  DEVICE static constexpr int part_of(int dot, int slice) { return dot * Config::kSlices + slice; }
  DEVICE static constexpr int dot_of(int part) { return part / Config::kSlices; }
  DEVICE static constexpr int slice_of(int part) { return part % Config::kSlices; }

  DEVICE static float whole(float sum) { return sum; }

  // `wave` counts the consumers' waves.
  DEVICE explicit FlippedAtom(int wave) : wave_(wave) {}

  DEVICE int wave() const { return wave_; }
  // Rows and columns count from the start of the strip.
  DEVICE int consumer_row() const { return wave_ / kGroupWaves * kConsumerRows; }
  DEVICE int wave_row() const { return wave_ * Fragment::kRows; }
  DEVICE int row(int own_row) const { return wave_row() + Fragment::row(own_row); }
  DEVICE static u32 column(int slice, int fragment, int own_line) {
    return slice * kSliceLines + fragment * Fragment::kLines + Fragment::line(own_line);
  }

  struct Operands {
    u64 inputs;
    u64 weights;
  };

  DEVICE Operands operands_in(const Buffer<Config>& buffer) const {
    return {describe_operand(buffer.inputs[0][consumer_row()]),
            describe_operand(buffer.weights[0][0][0])};
  }

  // Starts to multiply one part's whole step, from zero.
  DEVICE static void start(const Operands& operands, int part, PartSums& sums) {
    constexpr int kLineElements = Buffer<Config>::kLineElements;
#pragma unroll
    for (int k = 0; k < Config::kDepth; k += kDepth) {
      const int panel = k / kLineElements;
      const int piece = k % kLineElements / Product::kPieceElements;
      const int line = (panel * kParts + part) * kSliceLines;
      multiply_async<Product::kFormat, kSliceLines>(
          sums, operands.inputs + (panel * Config::kRows * kLinePieces + piece),
          operands.weights + (line * kLinePieces + piece), k > 0);
    }
  }

 private:
  int wave_;
};
