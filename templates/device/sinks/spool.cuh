// The sink that leaves results in a ring of chunks, which another wave stores while the consumers
// go on to the next strip. A processor's stores are too slow for them to wait for.
#pragma once

#include "sinks/chunks.cuh"

template <typename Config>
class SpoolSink {
  using Product = ProductOf<Config>;
  static constexpr int kChunks = Config::kSpoolRows / kChunkRows;
  static constexpr int kRowPieces = Config::kStrip / kPieceResults;
  // The spare piece puts neighbouring rows in different banks.
  using Chunk = Piece[kChunkRows][kRowPieces + 1];

 public:
  static constexpr bool kBorrowsBuffer = false;
  static constexpr bool kHasWave = true;
  struct Shared : Ring<Chunk, kChunks> {
    DEVICE void init() { Ring<Chunk, kChunks>::init(Config::kConsumers * kGroupThreads, kWave); }
  };

  DEVICE void take(const StripResults<Config>& strip, Shared& spool, Buffer<Config>&) {
    const int first_piece = strip.atom.consumer() * StripResults<Config>::kRowPieces;
#pragma unroll
    for (int first = 0; first < Config::kRows; first += kChunkRows, at_.advance()) {
      if (first >= strip.rows) break;
      typename StripResults<Config>::Pairs pairs;
      strip.finish(first, pairs);
      spool.wait_empty(at_);
      strip.transpose(pairs, [&](int row, int piece) {
        return &spool.slots[at_.slot][row][first_piece + piece];
      });
      arrive(&spool.full[at_.slot]);
    }
  }

  DEVICE static void drain(const Product& product, Tickets<Config>& tickets, Shared& spool) {
    Cursor<kChunks> at;
    for_each_strip<Config>(product, tickets, [&](const Strip<Config>& strip) {
      const int rows = strip.rows();
#pragma unroll 1
      for (int first = 0; first < rows; first += kChunkRows, at.advance()) {
        spool.wait_full(at);
        store(product, strip, spool.slots[at.slot], first, rows);
        arrive(&spool.empty[at.slot]);
      }
    });
  }

 private:
  // One wave keeps up only if a store has no condition of its own. So it stores whole octets: the
  // rows that fill one up repeat the last, and have its results.
  DEVICE static void store(const Product& product, const Strip<Config>& strip, const Chunk& chunk,
                           int first, int rows) {
    constexpr int kRowsPerPass = kWave / kRowPieces;
    constexpr int kPasses = 8 / kRowsPerPass;
    const int piece = lane_index() % kRowPieces;
    const int own_row = u32(lane_index()) / kRowPieces;
    const int column = strip.column() + piece * kPieceResults;
    if (column >= product.columns()) return;
#pragma unroll
    for (int octet = 0; octet < kChunkRows; octet += 8) {
      if (octet > 0 && first + octet >= rows) break;
      Piece pieces[kPasses];
      int indices[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const int row = octet + i * kRowsPerPass + own_row;
        indices[i] = strip.ticket.rows[first + row].index;
        pieces[i] = chunk[row][piece];
      }
#pragma unroll
      for (int i = 0; i < kPasses; ++i) store_piece(product.output(indices[i]) + column, pieces[i]);
    }
  }

  Cursor<kChunks> at_;
};
