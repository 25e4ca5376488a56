// The usual sink of a persistent block, for aligned 16-bit outputs. Each consumer stages results
// where its own weights were in the last buffer, and then stores whole pieces. It has room of its
// own instead if its weights are computed, and so are too small, or if the other needs the buffer
// next.
#pragma once

#include "sinks/chunks.cuh"

// With kTogether, all the consumers may read each other's staged results.
template <typename Config, bool kTogether>
struct Staging {
  static constexpr int kRows = Config::Product::kComputesWeights ? 64 / Config::kSlices : 64;
  static constexpr int kRowPieces = StripResults<Config>::kRowPieces;

  static constexpr bool kBorrowsBuffer = !Config::Product::kComputesWeights && !Config::kTakesTurns;
  static constexpr bool kHasWave = false;
  static constexpr int kOwnPieces = minimum(kRows, Config::kRows) * kRowPieces;
  template <bool kHasRoom, typename = void>
  struct Room {
    DEVICE void init() {}
  };
  template <typename Void>
  struct Room<true, Void> : Room<false> {
    Piece pieces[Config::kConsumers][kOwnPieces];
  };
  using Shared = Room<!kBorrowsBuffer>;

  DEVICE static Piece* area(Buffer<Config>& buffer, int consumer) {
    return buffer.weights[0][0][consumer * Config::kSlices * Config::Atom::kSliceLines];
  }

  DEVICE static int place(int row, int piece) {
    return u32(row) % kRows * kRowPieces + swizzle(row, piece);
  }

  // Stages kRows rows at a time in `own`, and calls `leave` with the first of them.
  template <typename Leave>
  DEVICE static void in_turns(const StripResults<Config>& strip, Piece* own, Leave leave) {
    const int consumer = strip.atom.consumer();
    const auto meet = [&] {
      team_barrier<(kTogether ? Config::kConsumers : 1) * kGroupThreads>(kTogether ? 0 : consumer);
    };
#pragma unroll
    for (int top = 0; top < Config::kRows; top += kRows) {
      if (top >= strip.rows) break;
      meet();
#pragma unroll
      for (int first = top; first < minimum(top + kRows, Config::kRows); first += kChunkRows) {
        if (first >= strip.rows) break;
        typename StripResults<Config>::Pairs pairs;
        strip.finish(first, pairs);
        strip.transpose(pairs, [&](int row, int piece) { return &own[place(first + row, piece)]; });
      }
      meet();
      leave(top);
    }
  }
};

template <typename Config>
class StagedSink : public Staging<Config, false> {
  using Staged = Staging<Config, false>;

 public:
  DEVICE void take(const StripResults<Config>& strip, typename Staged::Shared& room,
                   Buffer<Config>& buffer) {
    Piece* own;
    if constexpr (Staged::kBorrowsBuffer) {
      own = Staged::area(buffer, strip.atom.consumer());
    } else {
      own = room.pieces[strip.atom.consumer()];
    }
    Staged::in_turns(strip, own, [&](int first) { store(strip, first, own); });
  }

 private:
  DEVICE static void store(const StripResults<Config>& strip, int first, const Piece* staged) {
    constexpr int kRowsPerPass = kGroupThreads / Staged::kRowPieces;
    constexpr int kPasses = 4;  // Their reads go together, to wait for shared memory once.
    const int piece = u32(thread_index()) % Staged::kRowPieces;
    const int own_row = u32(thread_index()) % kGroupThreads / Staged::kRowPieces;
    const int column = strip.strip_column + strip.atom.first_column() + piece * kPieceResults;
    const int end = minimum(first + Staged::kRows, Config::kRows);
#pragma unroll
    for (int row = first; row < end; row += kPasses * kRowsPerPass) {
      if (row >= strip.rows) break;
      const int passes = minimum(kPasses, (end - row) / kRowsPerPass);
      Piece pieces[kPasses];
      int indices[kPasses];
#pragma unroll
      for (int i = 0; i < passes; ++i) {
        pieces[i] = staged[Staged::place(row + i * kRowsPerPass + own_row, piece)];
        indices[i] = strip.ticket.rows[row + i * kRowsPerPass + own_row].index;
      }
#pragma unroll
      for (int i = 0; i < passes; ++i) {
        if (row + i * kRowsPerPass + own_row < strip.rows && column < strip.product.columns()) {
          store_piece(strip.product.output(indices[i]) + column, pieces[i]);
        }
      }
    }
  }
};
