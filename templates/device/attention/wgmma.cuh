// A block's two products by wgmma. Four waves take them together, and each holds its operands and
// sums just as it would for mma.sync. They run on after these calls return.
#pragma once

#include "attention/softmax.cuh"
#include "intrinsics/hopper.cuh"

template <typename Config>
struct ByWarpgroup {
  using Product = ProductOf<Config>;
  using Sums = typename Config::Atom::Sums;
  using Left = typename Config::Atom::Left;
  static constexpr Format kFormat = Product::kFormat;
  static constexpr int kStripPieces = kBlockKeys * Lines::kStripPieces;

  // The operands in shared memory come as their descriptions.
  DEVICE static void start_scores(Sums* scores, const Left* queries, u64 keys) {
    begin_multiplies();
#pragma unroll
    for (int k = 0; k < Product::kDepth / 16; ++k) {
      multiply_64_async<kFormat, false>(sums_of(scores), queries[k].words,
                                        keys + (k / 4 * kStripPieces + k % 4 * 2), k > 0);
    }
    commit_multiplies();
  }

  // The last strip of values goes on into 16 lines of `ones`, which add up the masses.
  DEVICE static void start_values(Softmax<Config>& softmax, u64 values, u64 ones) {
    constexpr int kLast = Product::kColumns / 64 - 1;
    pin_values(softmax);
    begin_multiplies();
#pragma unroll
    for (int key = 0; key < kBlockKeys / 16; ++key) {
      const u32* weights = softmax.weights[key].words;
      const u64 lines = values + key * 16 * Lines::kStripPieces;
#pragma unroll
      for (int strip = 0; strip < kLast; ++strip) {
        multiply_64_async<kFormat, true>(sums_of(softmax.parts + 4 * strip), weights,
                                         lines + strip * kStripPieces, true);
      }
      multiply_72_async<kFormat>(sums_of(softmax.parts + 4 * kLast), sums_of(&softmax.masses),
                                 weights, lines + kLast * kStripPieces, ones);
    }
    commit_multiplies();
  }

  DEVICE static void end_scores(Sums* scores) {
    wait_for_multiplies<0>();
    pin_scores(scores);
  }

  DEVICE static void end_values(Softmax<Config>& softmax) {
    wait_for_multiplies<0>();
    pin_values(softmax);
  }

  // Keeps the compiler from moving work on these across a wait.
  DEVICE static void pin_scores(Sums* scores) { pin_sums<kBlockKeys / 2>(scores); }

  DEVICE static void pin_values(Softmax<Config>& softmax) {
    pin_sums<Product::kColumns / 2>(softmax.parts);
    pin_sums<4>(&softmax.masses);
#pragma unroll
    for (int i = 0; i < kBlockKeys / 4; ++i) pin(softmax.weights[i / 4].words[i % 4]);
  }

 private:
  DEVICE static float* sums_of(Sums* squares) { return reinterpret_cast<float*>(squares); }

  template <int kCount>
  DEVICE static void pin_sums(Sums* squares) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) pin(sums_of(squares)[i]);
  }
};
