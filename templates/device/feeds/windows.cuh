// Computed weights on NVIDIA's GPUs. Their codes and scales travel to shared memory as they are, a
// window of each line for each step, and each lane computes its own share of a matrix operand.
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
  // Starts the copies of one of kThreads threads.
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

  // A lane's registers for two matrix instructions on each of kSlices slices of 16 lines, from
  // element k of the step on. `line_of` counts through its two lines of each slice. With
  // kSkips, the caller asks for no run that lies wholly past the end of k.
  template <bool kSkips, int kSlices, typename LineOf>
  DEVICE static void compute(u32 (&to)[kSlices][2][4], int k, LineOf line_of) {
    Line lines[2 * kSlices];
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) lines[i] = line_of(i);
    const Product& product = *lines[0].product;
    const u32 first = lines[0].first + k;
    u32 pairs[2 * kSlices][kRunPairs];
#pragma unroll
    for (int i = 0; i < 2 * kSlices * kRunPairs; ++i) {
      pairs[i / kRunPairs][i % kRunPairs] =
          Config::Decoder::read(lines[i / kRunPairs], k, i % kRunPairs);
    }
    Config::Decoder::mend(lines, k, pairs);
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
#pragma unroll
      for (int j = 0; j < kRunPairs; ++j) {
        to[i / 2][j / 2][j % 2 * 2 + i % 2] = product.weight_pair(
            lines[i], first + j / 2 * 16, first + 8 * j + 2 * run_lane(), pairs[i][j]);
      }
    }
    const u32 depth = product.depth();
    if (Config::kWholeSteps || (kSkips && depth % kRunElements == 0) ||
        k + kRunElements <= depth % Config::kDepth || first + kRunElements <= depth) {
      return;
    }
    // The formula of no codes needn't be zero.
#pragma unroll
    for (int j = 0; j < kRunPairs; ++j) {
      const u32 mask = existing_pair(product.depth() - int(first + 8 * j + 2 * run_lane()));
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) to[i / 2][j / 2][j % 2 * 2 + i % 2] &= mask;
    }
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
