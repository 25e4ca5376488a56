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

// A block of one wave for each row. Most of the work is the same for all of a row's columns, and
// the blocks, which start early, crowd onto the few processors that the main loop leaves idle.
template <typename Config>
struct JoinSegments {
  using Product = ProductOf<Config>;

  static constexpr int kBatch = 8;  // Slots that are loaded while as many are joined.
  static constexpr int kOwn = ceil_div(Product::kColumns, kWave);

  // Lanes past the last column repeat it.
  DEVICE static int column(int own) {
    return minimum(own * kWave + lane_index(), Product::kColumns - 1);
  }

  struct Batch {
    // Slots past `count` repeat the last.
    DEVICE Batch(const float* slots, int first, int count) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* slot = slots + minimum(first + i, count - 1) * Slots<Config>::kFloats;
        peaks[i] = slot[0];
        masses[i] = slot[1];
#pragma unroll
        for (int own = 0; own < kOwn; ++own)
          parts[i][own] = slot[Config::kSlotHeader + column(own)];
      }
    }

    float peaks[kBatch];
    float masses[kBatch];
    float parts[kBatch][kOwn];
  };

  DEVICE static void run(const Product& product) {
    const int token = block_index() / Product::kHeads;
    const int head = block_index() % Product::kHeads;
    // The launch before is the main loop, which writes nothing that a row is made of.
    const typename Product::Row row = product.row(token, head);
    const Range segments = product.segments(row);
    const int count = int(segments.length());
    const float* slots = Slots<Config>::first_of(product, token, head);
    take_turn();
    if (product.is_spread()[block_index()] == 0) return;

    typename Product::Totals totals = product.first_totals(row);
    float columns[kOwn];
#pragma unroll
    for (int own = 0; own < kOwn; ++own) columns[own] = product.first_total(row, column(own));
    Batch next(slots, 0, maximum(count, 1));
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      const Batch batch = next;
      next = Batch(slots, first + kBatch, count);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const i64 segment = segments.first + first + i;
        const bool exists = first + i < count;
#pragma unroll
        for (int own = 0; own < kOwn; ++own) {
          const float total =
              product.next_total(row, segment, totals, batch.peaks[i], batch.masses[i], column(own),
                                 columns[own], batch.parts[i][own]);
          columns[own] = exists ? total : columns[own];
        }
        const typename Product::Totals next_totals =
            product.next_totals(row, segment, totals, batch.peaks[i], batch.masses[i]);
        totals = exists ? next_totals : totals;
      }
    }
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      *product.output(token, head, column(own)) =
          product.finish(row, totals, column(own), columns[own]);
    }
  }
};
