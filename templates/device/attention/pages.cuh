// The feed of the attention loop. It takes blocks of keys and of values in turn through a ring of
// Config::kBuffers buffers. Each key has an address of its own, so pages may be of any size.
#pragma once

#include "attention/range.cuh"
#include "tile.cuh"

// A block of keys or of values in shared memory: strips of 64 columns, each with a line for every
// key.
struct Lines {
  static constexpr int kStripPieces = 8;

  DEVICE Piece* piece(u32 line, u32 number) const {
    return start + number / kStripPieces * kBlockKeys * kStripPieces + line * kStripPieces +
           swizzle(line, number % kStripPieces);
  }

  // The same within a square, whose key and column are multiples of 16. This keeps what differs
  // between lanes apart from the constants, or else each address would take a register.
  DEVICE Piece* in_square(int key, int column, u32 line, u32 half) const {
    return piece(line, column % 64 / 8 + half) + (column / 64 * kBlockKeys + key) * kStripPieces;
  }

  Piece* start;
};

// Swaps a bit of the lane's number with one of the word's, in where each word lies.
template <int kLaneBit, int kWordBit>
DEVICE void trade_words(Piece& piece) {
  const bool is_upper = (lane_index() & kLaneBit) != 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i & kWordBit) continue;
    const u32 low = piece.words[i];
    const u32 high = piece.words[i + kWordBit];
    const u32 other = shuffle(is_upper ? low : high, lane_index() ^ kLaneBit);
    piece.words[i] = is_upper ? other : low;
    piece.words[i + kWordBit] = is_upper ? high : other;
  }
}

template <typename Config>
class PagedFeed {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  static constexpr int kAhead = Config::kBuffers - 1;
  static constexpr int kWaveLines = kBlockKeys * kWave / Config::kThreads;

 public:
  using Buffer =
      Piece[kBlockKeys *
            (Product::kDepth > Product::kColumns ? Product::kDepth : Product::kColumns) / 8];

  // `row` is any of the tile's. Keys outside `wanted` aren't read, and give zeros.
  DEVICE PagedFeed(const Product& product, const typename Product::Row& row, Range blocks,
                   Range wanted, Buffer* ring)
      : product_(product), row_(row), waiting_(blocks), wanted_(wanted), ring_(ring) {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      if (step % 2 == 0) {
        start<false>(step);
      } else {
        start<true>(step);
      }
    }
  }

  // All the block's threads call these by turns. Each ends the use of the lines before.
  DEVICE Lines next_keys() { return next<kAhead % 2 == 1>(); }
  DEVICE Lines next_values() { return next<kAhead % 2 == 0>(); }

 private:
  template <bool kStartsValues>
  DEVICE Lines next() {
    Atom::template wait_for_pieces<kAhead - 1>();
    block_barrier();
    const int ready = slot_;
    slot_ = ready + 1 == Config::kBuffers ? 0 : ready + 1;
    start<kStartsValues>(ready == 0 ? kAhead : ready - 1);
    return {ring_[ready]};
  }

  template <bool kValues>
  DEVICE void start(int slot) {
    if (!waiting_.is_empty()) {
#pragma unroll 1
      for (int done = 0; done < kWaveLines; done += kWave) {
        copy_lines<kValues>({ring_[slot]}, thread_index() / kWave * kWaveLines + done);
      }
      if (kValues) ++waiting_.first;
    }
    Atom::commit_pieces();
  }

  // Each lane finds one line, and then the wave copies them together.
  template <bool kValues>
  DEVICE void copy_lines(Lines to, int first_line) const {
    constexpr int kLines = minimum(kWaveLines, kWave);
    constexpr int kPieces = (kValues ? Product::kColumns : Product::kDepth) / 8;
    const int member = first_line + lane_index() % kLines;
    const u16* own = nullptr;
    if (wanted_.has(i64(u64(waiting_.first) * kBlockKeys + member))) {
      own = kValues ? product_.value_line(row_, waiting_.first, member)
                    : product_.key_line(row_, waiting_.first, member);
    }
    constexpr bool kAligned = kValues ? Product::kValuesAligned : Product::kKeysAligned;
#pragma unroll(kAligned ? 8 : 1)
    for (int pass = 0; pass < kLines * kPieces / kWave; ++pass) {
      const u32 number = pass * kWave + lane_index();
      const int line = number / kPieces;
      const int piece = number % kPieces;
      const auto* from = reinterpret_cast<const u16*>(shuffle_wide(i64(own), line));
      Piece* place = to.piece(first_line + line, piece);
      if constexpr (kAligned) {
        Atom::copy_piece(place, advance(from, piece * 8), from != nullptr);
      } else {
        const i64 step = kValues ? product_.value_step() : product_.key_step();
        *place = read_piece(advance(from, piece * 8 * step), step, from != nullptr ? 8 : 0);
      }
    }
  }

  const Product& product_;
  const typename Product::Row row_;
  Range waiting_;  // The blocks whose values haven't been started.
  const Range wanted_;
  Buffer* const ring_;
  int slot_ = 0;
};
