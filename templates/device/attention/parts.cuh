// Segments that are spread over several blocks leave their results in workspace, and a second
// launch joins them in order. That is the same arithmetic as when one block takes them in turn.
#pragma once

#include "attention/range.cuh"
#include "tile.cuh"

// Each row has a slot for each of its segments: the peak, the mass, a gap, and then the columns.
template <typename Config>
struct Slots {
  using Product = ProductOf<Config>;
  static constexpr int kFloats = Config::kSlotHeader + Product::kColumns;

  DEVICE static int per_row(const Product& product) {
    const u32 rows = u32(product.tokens() * Product::kHeads);
    return minimum(int(u32(Config::kMostPartFloats / kFloats) / rows), Config::kMostSlots);
  }

  DEVICE static float* first_of(const Product& product, i64 token, i64 head) {
    return product.parts() + (token * Product::kHeads + head) * per_row(product) * kFloats;
  }
};

// A block for each row, and a thread for each column.
template <typename Config>
struct JoinSegments {
  using Product = ProductOf<Config>;

  DEVICE static void run(const Product& product) {
    take_turn();
    if (product.is_spread()[block_index()] == 0) return;
    const int token = block_index() / Product::kHeads;
    const int head = block_index() % Product::kHeads;
    const int column = thread_index();
    const typename Product::Row row = product.row(token, head);
    const Range segments = product.segments(row);
    const float* slots = Slots<Config>::first_of(product, token, head);

    typename Product::Totals totals = product.first_totals(row);
    float total = product.first_total(row, column);
#pragma unroll 8
    for (int i = 0; i < int(segments.length()); ++i) {
      const float* slot = slots + i * Slots<Config>::kFloats;
      const i64 segment = segments.first + i;
      total = product.next_total(row, segment, totals, slot[0], slot[1], column, total,
                                 slot[Config::kSlotHeader + column]);
      totals = product.next_totals(row, segment, totals, slot[0], slot[1]);
    }
    *product.output(token, head, column) = product.finish(row, totals, column, total);
  }
};
