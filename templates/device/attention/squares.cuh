// A block's two products, for an atom whose waves each multiply one square at a time.
#pragma once

#include "attention/pages.cuh"

template <typename Config>
struct SquareBySquare {
  using Atom = typename Config::Atom;
  static constexpr int kRows = 16;  // That take these products together.

  template <typename Queries>
  DEVICE static void find_scores(typename Atom::Sums* scores, Queries& queries, Lines keys) {
#pragma unroll
    for (int square = 0; square < kBlockKeys / 16; ++square) scores[square] = {};
#pragma unroll
    for (int k = 0; k < Config::Product::kDepth / 16; ++k) {
      const typename Atom::Left query = queries[k];
#pragma unroll
      for (int square = 0; square < kBlockKeys / 16; ++square) {
        Atom::multiply(scores[square], query, Atom::read_keys(keys, square * 16, k * 16));
      }
    }
  }

  DEVICE static void add_values(typename Atom::Sums* parts, typename Atom::Left* weights,
                                Lines values) {
#pragma unroll
    for (int key = 0; key < kBlockKeys / 16; ++key) {
#pragma unroll
      for (int square = 0; square < Config::Product::kColumns / 16; ++square) {
        Atom::multiply(parts[square], weights[key],
                       Atom::read_values(values, key * 16, square * 16));
      }
    }
  }

  // Lets these products see the pieces that this thread has copied.
  DEVICE static void publish_pieces() {}
};
