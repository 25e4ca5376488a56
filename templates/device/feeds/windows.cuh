// Computed weights on NVIDIA's GPUs. Their codes and scales travel to shared memory as they are, a
// window of each line for each step.
#pragma once

#include "feeds/decoders.cuh"

// Of one stream. All but `run` count bytes.
struct Window {
  u32 run;  // This many elements of k have `run_bytes` of a line.
  u32 run_bytes;
  int line_bytes;
  u32 bytes;
  int pitch;
  int start;  // The pitches of the streams before it.
  int copy;   // What one asynchronous copy moves.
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
  static constexpr int kLines = Product::kDots * kColumns;

 public:
  // Starts the copies of one of kThreads threads, for the streams from kStream on.
  template <int kThreads, int kStream = 0>
  DEVICE void start(const Product& product, int group, int column, int step, u32 thread) {
    if constexpr (kStream < Config::kStreams) {
#pragma unroll
      for (int dot = 0; dot < Product::kDots; ++dot) {
        copy<kThreads, kStream>(product, dot, group, column, step, thread);
      }
      start<kThreads, kStream + 1>(product, group, column, step, thread);
    }
  }

  // What the Product's formula and the decoder see.
  struct Line {
    using Decoder = typename Config::Decoder;

    const Product* product;
    const u8* bytes;
    u32 first;  // The step's first k.
    int number;
    int dot;
    int group;
    int column;

    template <typename Bits, int kStream>
    DEVICE const Bits* window() const {
      return reinterpret_cast<const Bits*>(bytes + offset<kStream>(number));
    }
    // The stream's element for a k of this step.
    template <typename Bits, int kStream>
    DEVICE Bits at(u32 k) const {
      constexpr Window kOwn = Config::kWindows[kStream];
      return window<Bits, kStream>()[k / kOwn.run % (kOwn.bytes / sizeof(Bits))];
    }
  };

  // `first_column` is that of the copies, and `column` counts from it.
  DEVICE Line line(const Product& product, int group, int first_column, int step, int dot,
                   int column) const {
    return {&product, bytes_, u32(step) * Config::kDepth, dot * kColumns + column,
            dot,      group,  first_column + column};
  }

  // Where the copy engine may put the first stream's window of a line, and those of the next ones.
  DEVICE Piece* codes(int dot, int column) {
    return reinterpret_cast<Piece*>(bytes_ + offset<0>(dot * kColumns + column));
  }

 private:
  template <int kStream>
  DEVICE static int offset(int line) {
    constexpr Window kOwn = Config::kWindows[kStream];
    return kLines * kOwn.start + line * kOwn.pitch;
  }

  // Neighbouring threads share a line. Past the last column nothing is copied, for nothing is kept.
  template <int kThreads, int kStream>
  DEVICE void copy(const Product& product, int dot, int group, int column, int step, u32 thread) {
    constexpr Window kOwn = Config::kWindows[kStream];
    constexpr int kCopies = kOwn.bytes / kOwn.copy;
    constexpr int kSharers = minimum(kCopies & -kCopies, 8);
    constexpr int kPerPass = kThreads / kSharers;
    const int own_line = thread / kSharers;
    const int own_byte = thread % kSharers * kOwn.copy;
    const int first = (u32(step) * Config::kDepth / kOwn.run * kOwn.run_bytes & ~3u) + own_byte;
    const u8* start = product.stream(kStream, dot, group, column);
    const i64 stride = product.stream_step(kStream, dot);
    const int left = start ? kOwn.line_bytes - first : 0;
    const int lines = minimum(product.columns() - column, kColumns) - own_line;
    const u8* from = advance(start, own_line * stride + first);
    u8* to = bytes_ + offset<kStream>(dot * kColumns + own_line) + own_byte;
    using Unit = typename CopyUnit<kOwn.copy>::Type;
    const auto copy_line = [&](int line, int bytes) {
#pragma unroll
      for (int at = 0; at < kOwn.bytes; at += kSharers * kOwn.copy) {
        copy_async(reinterpret_cast<Unit*>(to + line * kOwn.pitch + at), advance(from, at),
                   maximum(minimum(bytes - at, kOwn.copy), 0));
      }
      from = advance(from, kPerPass * stride);
    };
    // A copy is one instruction only if it has no condition, and a constant length.
    constexpr int kWhole = kOwn.bytes - (kSharers - 1) * kOwn.copy;
    if (left >= kWhole && lines > kColumns - kPerPass && kColumns % kPerPass == 0) {
#pragma unroll
      for (int line = 0; line < kColumns; line += kPerPass) copy_line(line, kWhole);
    } else {
#pragma unroll 1
      for (int line = 0; line < lines; line += kPerPass) copy_line(line, left);
    }
  }

  u8 bytes_[kLines * Config::kLineBytes];
};
