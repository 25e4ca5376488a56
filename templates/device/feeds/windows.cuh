// Computed weights on NVIDIA's GPUs. Their codes and scales travel to shared memory as they are, a
// window of each stream for each step.
#pragma once

#include "feeds/decoders.cuh"

// A window is some blocks of rows. Where the stream's lines lie along k, a row is part of one line.
// Where they lie across it, a row is one run of k in all the columns. All but `run` count bytes.
struct Window {
  u32 run;  // This many elements of k have `run_bytes` of a line.
  u32 run_bytes;
  bool is_across;
  int length;  // Of the whole stream along k: its runs if it lies across, and else a line's bytes.
  int blocks;  // One for each dot, or one for both if their lines alternate.
  u32 rows;
  u32 bytes;  // Of a row.
  int pitch;
  int start;
  int copy;  // What one asynchronous copy moves.
};

template <int kBytes>
struct CopyUnit {
  using Type = u32;
};
template <>
struct CopyUnit<sizeof(Piece)> {
  using Type = Piece;
};

// One step of kColumns columns of each dot.
template <typename Config, int kColumns>
class alignas(16) Windows {
  using Product = ProductOf<Config>;

 public:
  // Where a block comes from. Its rows past `rows` are left as they were, for no result keeps
  // anything of them, and the bytes of a row past `bytes` are zeros.
  struct Source {
    const u8* start;
    i64 stride;
    int rows;
    int bytes;
  };

  template <int kStream>
  DEVICE static Source source(const Product& product, int block, int group, int column, int step) {
    constexpr Window kOwn = Config::kWindows[kStream];
    const u8* start = product.stream(kStream, block, group, column);
    const i64 stride = product.stream_step(kStream, block);
    const int run = u32(step) * Config::kDepth / kOwn.run;
    const int columns = minimum(product.columns() - column, kColumns);
    if constexpr (kOwn.is_across) {
      return {advance(start, run * stride), stride, minimum(kOwn.length - run, kOwn.rows),
              start ? columns * int(kOwn.bytes / kColumns) : 0};
    }
    const int first = run * kOwn.run_bytes & ~3u;
    return {advance(start, first), stride, columns, start ? kOwn.length - first : 0};
  }

  template <int kStream>
  DEVICE u8* row(int block, int number) {
    constexpr Window kOwn = Config::kWindows[kStream];
    return bytes_ + kOwn.start + (block * kOwn.rows + number) * kOwn.pitch;
  }

  // Starts the copies of one of kThreads threads, for the streams from kStream to before kEnd.
  template <int kThreads, int kStream = 0, int kEnd = Config::kStreams>
  DEVICE void start(const Product& product, int group, int column, int step, u32 thread) {
    if constexpr (kStream < kEnd) {
#pragma unroll
      for (int block = 0; block < Config::kWindows[kStream].blocks; ++block) {
        copy<kThreads, kStream>(source<kStream>(product, block, group, column, step), block,
                                thread);
      }
      start<kThreads, kStream + 1, kEnd>(product, group, column, step, thread);
    }
  }

  // What the Product's formula and the decoder see.
  struct Line {
    using Decoder = typename Config::Decoder;

    const Product* product;
    const u8* bytes;
    u32 first;  // The step's first k.
    int place;  // Among the columns of the windows.
    int dot;
    int group;
    int column;

    // The line's part of a run of this step, by its number in the step.
    template <typename Bits, int kStream>
    DEVICE const Bits* run(u32 number) const {
      constexpr Window kOwn = Config::kWindows[kStream];
      constexpr int kShared = Product::kDots / kOwn.blocks;
      const int block = kShared > 1 ? 0 : dot;
      const int row = kOwn.is_across ? number : place;
      const int part = kOwn.is_across ? place * kShared + dot - block : number;
      return reinterpret_cast<const Bits*>(
          bytes + kOwn.start + (block * kOwn.rows + row) * kOwn.pitch + part * kOwn.run_bytes);
    }
    // The stream's element for a k of this step.
    template <typename Bits, int kStream>
    DEVICE Bits at(u32 k) const {
      constexpr Window kOwn = Config::kWindows[kStream];
      return *run<Bits, kStream>(k / kOwn.run %
                                 (kOwn.is_across ? kOwn.rows : kOwn.bytes / sizeof(Bits)));
    }
  };

  // `first_column` is that of the copies, and `column` counts from it.
  DEVICE Line line(const Product& product, int group, int first_column, int step, int dot,
                   int column) const {
    return {&product, bytes_, u32(step) * Config::kDepth, column,
            dot,      group,  first_column + column};
  }

 private:
  // Neighbouring threads share a row.
  template <int kThreads, int kStream>
  DEVICE void copy(const Source& source, int block, u32 thread) {
    constexpr Window kOwn = Config::kWindows[kStream];
    constexpr int kCopies = kOwn.bytes / kOwn.copy;
    constexpr int kSharers = minimum(kCopies & -kCopies, kThreads);
    constexpr int kPerPass = kThreads / kSharers;
    const int own_row = thread / kSharers;
    const int own_byte = thread % kSharers * kOwn.copy;
    const int rows = source.rows - own_row;
    const int left = source.bytes - own_byte;
    const u8* from = advance(source.start, own_row * source.stride + own_byte);
    u8* to = row<kStream>(block, own_row) + own_byte;
    using Unit = typename CopyUnit<kOwn.copy>::Type;
    const auto copy_row = [&](int number, int bytes) {
#pragma unroll
      for (int at = 0; at < kOwn.bytes; at += kSharers * kOwn.copy) {
        copy_async(reinterpret_cast<Unit*>(to + number * kOwn.pitch + at), advance(from, at),
                   maximum(minimum(bytes - at, kOwn.copy), 0));
      }
      from = advance(from, kPerPass * source.stride);
    };
    // A copy is one instruction only if it has no condition, and a constant length.
    if (source.bytes >= int(kOwn.bytes) && source.rows == kOwn.rows) {
#pragma unroll
      for (int number = 0; number < kOwn.rows; number += kPerPass) {
        if (kOwn.rows % kPerPass == 0 || number < rows) copy_row(number, kOwn.bytes);
      }
    } else {
#pragma unroll 1
      for (int number = 0; number < rows; number += kPerPass) copy_row(number, left);
    }
  }

  u8 bytes_[Config::kWindowBytes];
};
