// A block's two products by wgmma, with the members of attention/squares.cuh. Four waves take them
// together, and each holds its operands and sums just as it would for mma.sync.
#pragma once

#include "attention/pages.cuh"
#include "intrinsics/hopper.cuh"

template <typename Config>
struct ByWarpgroup {
  using Product = ProductOf<Config>;
  using Sums = typename Config::Atom::Sums;
  using Left = typename Config::Atom::Left;
  static constexpr int kRows = 64;
  static constexpr int kStripPieces = kBlockKeys * Lines::kStripPieces;
  static_assert(!Config::kStashesQueries);

  template <typename Queries>
  DEVICE static void find_scores(Sums* scores, Queries& queries, Lines keys) {
    const u64 first = describe_operand(keys.start);
    begin_multiplies();
#pragma unroll
    for (int k = 0; k < Product::kDepth / 16; ++k) {
      multiply_64_async<Product::kFormat, false>(sums_of(scores), queries[k].words,
                                                 first + (k / 4 * kStripPieces + k % 4 * 2), k > 0);
    }
    finish<kBlockKeys>(scores);
  }

  DEVICE static void add_values(Sums* parts, Left* weights, Lines values) {
    const u64 first = describe_operand(values.start);
    pin_sums<Product::kColumns>(parts);
    pin_weights(weights);
    begin_multiplies();
#pragma unroll
    for (int key = 0; key < kBlockKeys / 16; ++key) {
#pragma unroll
      for (int strip = 0; strip < Product::kColumns / 64; ++strip) {
        multiply_64_async<Product::kFormat, true>(
            sums_of(parts + 4 * strip), weights[key].words,
            first + (strip * kStripPieces + key * 16 * Lines::kStripPieces), true);
      }
    }
    finish<Product::kColumns>(parts);
    pin_weights(weights);
  }

  DEVICE static void publish_pieces() { fence_shared_memory(); }

 private:
  DEVICE static float* sums_of(Sums* squares) { return reinterpret_cast<float*>(squares); }

  template <int kColumns>
  DEVICE static void pin_sums(Sums* squares) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) pin(sums_of(squares)[i]);
  }

  DEVICE static void pin_weights(Left* weights) {
#pragma unroll
    for (int i = 0; i < kBlockKeys / 4; ++i) pin(weights[i / 4].words[i % 4]);
  }

  template <int kColumns>
  DEVICE static void finish(Sums* squares) {
    commit_multiplies();
    wait_for_multiplies<0>();
    pin_sums<kColumns>(squares);
  }
};
