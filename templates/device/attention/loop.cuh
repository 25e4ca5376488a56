// The main loop of attention. A block takes one tile of rows through its keys, with 16 rows for
// each wave. Config::kSpread blocks may share a tile's segments. docs/attention.md has the whole
// picture.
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
  static constexpr int kSpread = Config::kSpread;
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
    const u32 count = RowTile<Config>::count(product) * kSpread;
#pragma unroll 1
    for (u32 item = block_index(); item < count; item += block_count()) {
      const RowTile<Config> tile(product, item / kSpread);
      take_share(product, tile, item % kSpread);
    }
  }

 private:
  DEVICE static void take_share(const Product& product, const RowTile<Config>& tile, int share) {
    Range segments = tile.segments;
    bool is_spread = false;
    if constexpr (kSpread > 1) {
      is_spread = segments.length() > 1 && segments.length() <= Slots<Config>::per_row(product);
      if (share == 0 && thread_index() < tile.rows) {
        product
            .is_spread()[tile.token(thread_index()) * Product::kHeads + tile.head(thread_index())] =
            is_spread;
      }
      if (is_spread) {
        const int each = ceil_div(int(segments.length()), kSpread);
        segments =
            segments.overlap({segments.first + share * each, segments.first + (share + 1) * each});
      }
      if (is_spread ? segments.is_empty() : share > 0) return;
    }
    walk(product, tile, segments, is_spread);
  }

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

  DEVICE static void walk(const Product& product, const RowTile<Config>& tile, Range segments,
                          bool is_spread) {
    Piece* shared = shared_memory<Shared>().pieces;
    const Range blocks = segments.is_empty()
                             ? Range::none()
                             : tile.blocks.overlap(segments.scaled(Product::kSegmentBlocks));
    Feed feed(product, tile.row(product, 0), blocks, tile.keys,
              reinterpret_cast<typename Feed::Buffer*>(shared));

    // A wave with no rows only helps to feed the others.
    const bool has_rows =
        thread_index() / kWave * 16 / Config::Products::kRows * Config::Products::kRows < tile.rows;
    Row rows[Atom::kOwnRows];
#pragma unroll
    for (int row = 0; row < Atom::kOwnRows; ++row) rows[row] = tile.row(product, Sink::place(row));
    Queries queries(shared + kQueriesAt);
    load_queries(product, rows, queries);
    Sink sink(product, tile, rows, shared + kTotalsAt);

#pragma unroll 1
    for (i64 segment = segments.first; segment < segments.last; ++segment) {
      Softmax<Config> softmax(product, rows);
      const Range own = blocks.overlap(Range{segment, segment + 1}.scaled(Product::kSegmentBlocks));
#pragma unroll 1
      for (i64 block = own.first; block < own.last; ++block) {
        const Lines keys = feed.next_keys();
        if (has_rows) softmax.weigh(queries, keys, block, tile.open.has(block));
        const Lines values = feed.next_values();
        if (has_rows) softmax.add(values, tile.open.has(block));
      }
      if constexpr (kSpread > 1) {
        if (is_spread) sink.leave(segment, softmax);
      }
      if (has_rows && !is_spread) sink.join(segment, softmax);
    }
    if (!is_spread) sink.store();
    // The next tile will fill the ring.
    block_barrier();
  }
};
