// The main loop of attention for waves that multiply on their own, and copy their own keys. A block
// takes a share through its keys, with 16 rows for each wave. docs/attention.md has the picture.
#pragma once

#include "attention/totals.cuh"

template <typename Config>
class AttentionLoop {
  using Product = ProductOf<Config>;
  using Row = typename Product::Row;
  using Atom = typename Config::Atom;
  using Feed = PagedFeed<Config>;
  using Sink = TotalsSink<Config>;
  using Queries =
      Stash<typename Atom::Left, Product::kDepth / 16, Config::kThreads, Config::kStashesQueries>;
  static constexpr int kBufferPieces = sizeof(typename Feed::Buffer) / sizeof(Piece);
  static constexpr int kTotalsAt = Config::kBuffers * kBufferPieces;
  static constexpr int kQueriesAt = kTotalsAt + Sink::Columns::kBytes / sizeof(Piece);

  struct Shared {
    Piece pieces[kQueriesAt + Queries::kBytes / sizeof(Piece)];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

 public:
  DEVICE static void run(const Product& product) {
    take_turn();
    // The grid is a guess, for only the device knows how many runs there are.
    const u32 tiles = RowTile<Config>::count(product);
#pragma unroll 1
    for (u32 number = block_index(); number < tiles * Config::kSpread; number += block_count()) {
      const Share<Config> share(product, number, tiles, thread_index());
      if (!share.is_idle) walk(product, share);
    }
  }

 private:
  DEVICE static void load_queries(const Product& product, const Row (&rows)[Atom::kOwnRows],
                                  Queries& queries) {
#pragma unroll
    for (int square = 0; square < Product::kDepth / 16; ++square) {
      typename Atom::Left query;
#pragma unroll
      for (int own = 0; own < 2 * Atom::kOwnRows; ++own) {
        const Row& row = rows[own / 2];
        const int k = square * 16 + Atom::column(own % 2 * 2);
        query.pair(own / 2, own % 2) = product.query(row, k) | u32(product.query(row, k + 1)) << 16;
      }
      queries[square] = query;
    }
  }

  DEVICE static void weigh(Softmax<Config>& softmax, Queries& queries, Lines keys, i64 block,
                           bool is_open) {
    typename Softmax<Config>::Scores scores = {};
#pragma unroll
    for (int k = 0; k < Product::kDepth / 16; ++k) {
      const typename Atom::Left query = queries[k];
#pragma unroll
      for (int square = 0; square < kBlockKeys / 16; ++square)
        Atom::multiply(scores[square], query, Atom::read_keys(keys, square * 16, k * 16));
    }
    if (is_open) {
      softmax.template weigh<false>(scores, block);
    } else {
      softmax.template weigh<true>(scores, block);
    }
  }

  DEVICE static void walk(const Product& product, const Share<Config>& tile) {
    Piece* shared = shared_memory<Shared>().pieces;
    Feed feed(product, tile.row(product, 0), tile.blocks, tile.keys,
              reinterpret_cast<typename Feed::Buffer*>(shared));

    // A wave with no rows only helps to feed the others.
    const bool has_rows = thread_index() / kWave * 16 < tile.rows;
    Row rows[Atom::kOwnRows];
#pragma unroll
    for (int row = 0; row < Atom::kOwnRows; ++row) rows[row] = tile.row(product, Sink::place(row));
    Queries queries(shared + kQueriesAt);
    load_queries(product, rows, queries);
    Sink sink(product, tile, rows, shared + kTotalsAt);
    Softmax<Config> softmax(product, rows);

#pragma unroll 1
    for (i64 segment = tile.segments.first; segment < tile.segments.last; ++segment) {
      softmax.begin_segment();
      const Range own =
          tile.blocks.overlap(Range{segment, segment + 1}.scaled(Product::kSegmentBlocks));
#pragma unroll 1
      for (i64 block = own.first; block < own.last; ++block) {
        const bool is_open = tile.open.has(block);
        const Lines keys = feed.next_keys();
        if (has_rows) weigh(softmax, queries, keys, block, is_open);
        const Lines values = feed.next_values();
        if (!has_rows) continue;
        if (!is_open && Softmax<Config>::has_non_finite(values)) {
          softmax.add_with_care(values);
        } else {
          softmax.add(values);
        }
      }
      if (has_rows) sink.take(segment, softmax);
    }
    if (has_rows) sink.finish();
    // The next tile will fill the ring.
    block_barrier();
  }
};
