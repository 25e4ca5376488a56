// wgmma on sm_90a. Weights take its fixed side of 64 lines,
// and rows its other side, whose width each tile picks at run time.
#pragma once

#include "atoms/fragment.cuh"
#include "loops/strips.cuh"

// An object of it is one wave's view. The four waves of a consumer each hold 16 of a slice's lines.
template <typename Config>
class WgmmaAtom {
 public:
  using Fragment = NvidiaFragment;
  using Product = ProductOf<Config>;
  static constexpr int kSliceLines = 64;
  static constexpr int kDepth = 2 * Product::kPieceElements;
  // A part is what one instruction multiplies: one dot's slice.
  static constexpr int kParts = Product::kDots * Config::kSlices;

  // A part's sums are a fragment for each band of rows, one after another.
  DEVICE static constexpr int sum_count(int rows) {
    return rows / Fragment::kRows * Fragment::kSums;
  }
  using Sums = float[kParts][Config::kRows / Fragment::kRows * Fragment::kSums];

  DEVICE static constexpr int part_of(int dot, int slice) { return dot * Config::kSlices + slice; }
  DEVICE static constexpr int dot_of(int part) { return part / Config::kSlices; }
  DEVICE static constexpr int slice_of(int part) { return part % Config::kSlices; }

  DEVICE static float whole(float sum) { return sum; }

  // `wave` counts the consumers' waves.
  DEVICE explicit WgmmaAtom(int wave) : wave_(wave) {}

  DEVICE int wave() const { return wave_; }
  DEVICE int consumer() const { return wave_ / kGroupWaves; }
  // Columns count from the start of the strip.
  DEVICE int first_column() const {
    return (Config::kTakesTurns ? 0 : consumer()) * Config::kSlices * kSliceLines;
  }
  // Which of the consumer's runs of lines this lane's `own_line` of a slice is in.
  DEVICE int run(int slice, int own_line) const {
    return (slice * kGroupWaves + wave_ % kGroupWaves) * Fragment::kOwnLines + own_line;
  }
  DEVICE int column(int slice, int own_line) const {
    return first_column() + run(slice, own_line) * Fragment::kLineRun + Fragment::first_line();
  }

  struct Operands {
    u64 weights;
    u64 inputs;
  };

  DEVICE Operands operands_in(const Buffer<Config>& buffer) const {
    return {describe_operand(buffer.weights[0][0][first_column()]),
            describe_operand(buffer.inputs[0][0])};
  }

  // Starts to multiply the kDepth elements from `k` on. It overwrites the sums unless it `adds`.
  template <int kWidth>
  DEVICE static void start(const Operands& operands, int part, int k, float* sums, bool adds) {
    constexpr int kLineElements = Buffer<Config>::kLineElements;
    const int panel = k / kLineElements;
    const int piece = k % kLineElements / Product::kPieceElements;
    const int line =
        (panel * Product::kDots + dot_of(part)) * Config::kStrip + slice_of(part) * kSliceLines;
    multiply_async<Product::kFormat, kWidth>(
        sums, operands.weights + (line * kLinePieces + piece),
        operands.inputs + (panel * Config::kRows * kLinePieces + piece), adds);
  }

  // The same, for weights that are in registers.
  template <int kWidth>
  DEVICE static void start(const u32* weights, u64 inputs, int k, float* sums, bool adds) {
    constexpr int kLineElements = Buffer<Config>::kLineElements;
    const int piece = k / kLineElements * Config::kRows * kLinePieces +
                      k % kLineElements / Product::kPieceElements;
    multiply_async<Product::kFormat, kWidth>(sums, weights, inputs + piece, adds);
  }

  // Must follow the wait for a part's instructions, before its sums are read.
  template <int kWidth>
  DEVICE static void pin_sums(float* sums) {
#pragma unroll
    for (int i = 0; i < sum_count(kWidth); ++i) pin(sums[i]);
  }

 private:
  int wave_;
};
