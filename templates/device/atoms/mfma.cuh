// The 16x16x16 MFMA of AMD's CDNA GPUs.
#pragma once

#include "atoms/fragment.cuh"
#include "float8.cuh"
#include "intrinsics/hip.cuh"
#include "loops/patch.cuh"

template <typename Config>
struct MfmaAtom {
  using Fragment = AmdFragment;
  static constexpr int kDepth = 32;  // Of one call of multiply().
  // With a branch in the loop, the compiler copies the sums between registers.
  static constexpr bool kSkipsSpareBands = false;

  // Zeros past the end of k turn a sum that underflowed to -0 into +0, so every dot is made so.
  DEVICE static float whole(float sum) { return sum + 0.0f; }

  // Adds the products of the elements from `k` on to a wave's sums, in ascending order. Lane
  // 16q + l gives each instruction the quad q of line l of both operands.
  template <typename Weights, typename Inputs, typename Sums>
  DEVICE static void multiply(const Weights& weights, const Inputs& inputs, int k, int /*rows*/,
                              Sums& sums) {
    using Own = Patch<Config>;
    const int line = lane_index() % 16;
    const int quad = lane_index() / 16;
    typename Config::WeightFeed::QuadPair left[Own::kSlices];
#pragma unroll
    for (int slice = 0; slice < Own::kSlices; ++slice) {
      left[slice] =
          Config::WeightFeed::read(weights, Own::first_line() + slice * 16 + line, k, quad);
    }
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
      const auto right = Config::InputFeed::read(inputs, Own::first_row(band) + line, k, quad);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int slice = 0; slice < Own::kSlices; ++slice) {
          multiply_16x16x16<widened(Config::Product::kFormat)>(
              sums[slice][band], left[slice].quads[half].words, right.quads[half].words);
        }
      }
    }
  }
};
