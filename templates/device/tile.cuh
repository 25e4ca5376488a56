// A tile is up to Config::kRows rows of one group, by Config::kColumns columns. A main loop goes
// along its k in steps of Config::kDepth elements.
//
// Every part is a template over one Config, which the compiler prints for each launch. It holds the
// schedule's numbers, names the parts, and names the Product: the kernel's sizes, addresses and
// arithmetic. docs/dot-route.md lists the members of both.
#pragma once

#include "scalar.cuh"

struct Tile {
  int group;
  int column;  // The first one.
  int rows;    // Negative when there is no such tile.
};

template <typename Config>
using ProductOf = typename Config::Product;

template <typename Config>
DEVICE int column_tiles(const ProductOf<Config>& product) {
  return ceil_div(product.columns(), Config::kColumns);
}

template <typename Config>
DEVICE int step_count(const ProductOf<Config>& product) {
  return ceil_div(product.depth(), Config::kDepth);
}

// How many elements of the piece that starts at k exist.
template <typename Config>
DEVICE int piece_length(const ProductOf<Config>& product, int k) {
  constexpr int kWhole = ProductOf<Config>::kPieceElements;
  return Config::kWholeSteps ? kWhole : maximum(0, minimum(product.depth() - k, kWhole));
}

// Keeps as many of a pair of 16-bit elements as are left.
DEVICE u32 existing_pair(int left) { return left > 1 ? ~0u : left > 0 ? 0xffff : 0; }

// In shared memory, the same piece of eight neighbouring lines falls in eight groups of banks.
DEVICE int swizzle(int line, int piece) { return piece ^ (line & 7); }

// Waits until the launch before has ended, and lets the next begin. See codegen/overlap.h.
DEVICE void take_turn() {
  wait_for_predecessor();
  release_successor();
}
