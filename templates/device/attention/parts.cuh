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

  static constexpr int kBatch = 8;  // Slots that are loaded while as many are joined.

  struct Batch {
    // Slots past `count` repeat the last.
    DEVICE Batch(const float* slots, int first, int count) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* slot = slots + minimum(first + i, count - 1) * Slots<Config>::kFloats;
        peaks[i] = slot[0];
        masses[i] = slot[1];
        parts[i] = slot[Config::kSlotHeader + thread_index()];
      }
    }

    float peaks[kBatch];
    float masses[kBatch];
    float parts[kBatch];
  };

  DEVICE static void run(const Product& product) {
    const int token = block_index() / Product::kHeads;
    const int head = block_index() % Product::kHeads;
    const int column = thread_index();
    // The launch before is the main loop, which writes nothing that a row is made of.
    const typename Product::Row row = product.row(token, head);
    const Range segments = product.segments(row);
    const int count = int(segments.length());
    const float* slots = Slots<Config>::first_of(product, token, head);
    take_turn();
    if (product.is_spread()[block_index()] == 0) return;
    // A long cache has pushed the first slots out of L2.
    if (column == 0 && count > kBatch) prefetch(slots, count * Slots<Config>::kFloats / 4);

    typename Product::Totals totals = product.first_totals(row);
    float total = product.first_total(row, column);
    Batch next(slots, 0, maximum(count, 1));
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      const Batch batch = next;
      next = Batch(slots, first + kBatch, count);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const i64 segment = segments.first + first + i;
        const float next_total = product.next_total(row, segment, totals, batch.peaks[i],
                                                    batch.masses[i], column, total, batch.parts[i]);
        const typename Product::Totals next_totals =
            product.next_totals(row, segment, totals, batch.peaks[i], batch.masses[i]);
        const bool exists = first + i < count;
        total = exists ? next_total : total;
        totals = exists ? next_totals : totals;
      }
    }
    *product.output(token, head, column) = product.finish(row, totals, column, total);
  }
};
