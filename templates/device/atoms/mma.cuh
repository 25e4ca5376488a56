// mma.sync, on every NVIDIA GPU from sm_80. Weights take its 16-wide side and rows its 8-wide side,
// so that a single row wastes little.
#pragma once

#include "atoms/fragment.cuh"
#include "float8.cuh"
#include "intrinsics/cuda.cuh"
#include "loops/patch.cuh"

template <typename Config>
struct MmaAtom {
  using Fragment = NvidiaFragment;
  static constexpr int kDepth = 32;  // Of one call of multiply().
  static constexpr bool kSkipsSpareBands = true;

  // The dot that a finished sum stands for.
  DEVICE static float whole(float sum) { return sum; }

  // Adds the products of the elements from `k` on to a wave's sums, in ascending order.
  template <typename Weights, typename Inputs, typename Sums>
  DEVICE static void multiply(const Weights& weights, const Inputs& inputs, int k, int rows,
                              Sums& sums) {
    using Own = Patch<Config>;
    u32 left[Own::kSlices][2][4];
    Config::WeightFeed::read_slices(left, weights, k);
#pragma unroll
    for (int band = 0; band < Own::kBands; ++band) {
      if (Own::is_spare(band, rows)) break;
      u32 right[4];
      Config::InputFeed::read(
          right, inputs, [&](int, int i) { return (band * 8 + i) % Config::kRows; },
          [&](int matrix) { return k + matrix * 8; });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int slice = 0; slice < Own::kSlices; ++slice) {
          multiply_16x8x16<widened(Config::Product::kFormat)>(sums[slice][band], left[slice][half],
                                                              right[2 * half], right[2 * half + 1]);
        }
      }
    }
  }
};
