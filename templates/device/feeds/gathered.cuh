// Feeds wgmma its rows, wherever each lies, by cp.async.
#pragma once

#include "loops/strips.cuh"

// A gathering thread has the same piece of every eighth line.
template <typename Config>
struct GatherShare {
  DEVICE static int piece() { return u32(thread_index()) % kLinePieces; }
  DEVICE static int line(int octet) {
    return octet * 8 + u32(thread_index()) % kGatherThreads / kLinePieces;
  }
  DEVICE static int k(int step, int panel) {
    return step * Config::kDepth + panel * Buffer<Config>::kLineElements +
           piece() * Config::Product::kPieceElements;
  }
  DEVICE static Piece* place(Piece (*lines)[kLinePieces], int octet) {
    return &lines[line(octet)][piece() ^ line(0)];
  }
};

// For each step, a feed calls `filler.begin`, fills `filler.buffer()`, makes one arrival a thread
// at `filler.full()`, and calls `filler.advance`.
template <typename Config>
class GatheredInputs {
  using Product = ProductOf<Config>;
  using Own = GatherShare<Config>;
  static constexpr int kPanels = Buffer<Config>::kPanels;
  static constexpr int kOctets = Config::kRows / 8;
  static constexpr int kElementBytes = sizeof(typename Product::Element);

 public:
  template <typename Filler>
  DEVICE static void fill(const Product& product, const Strip<Config>& strip, Filler& filler) {
    const int rows = strip.rows();
    const int steps = strip_steps<Config>(product);
    if (Config::kSpan > 1 && Config::kBuffers % steps == 0 &&
        strip.number * steps >= Config::kBuffers) {
      keep(product, strip, filler);
    } else if (shuffle(strip.ticket.has_zeros, 0)) {
      copy_with_zeros(product, strip, rows, filler);
    } else {
      copy(product, strip, rows, filler);
    }
  }

 private:
  // Two waves keep up with the matrix unit only if a copy is one instruction. So a run of steps
  // shares its addresses and differs in constant offsets, and no copy has a condition of its own.
  template <typename Filler>
  DEVICE static void copy(const Product& product, const Strip<Config>& strip, int rows,
                          Filler& filler) {
    constexpr int kRun = maximum(4 / kPanels, 1);
#pragma unroll 1
    for (int first = 0; first < strip_steps<Config>(product); first += kRun) {
      const int k = Own::k(first, 0);
      const typename Product::Element* starts[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        starts[octet] = advance(strip.ticket.inputs[Own::line(octet)], k);
      }
#pragma unroll
      for (int step = 0; step < kRun; ++step, filler.advance()) {
        if (first + step >= strip_steps<Config>(product)) break;
        filler.begin(strip, first + step);
#pragma unroll
        for (int i = 0; i < kOctets * kPanels; ++i) {
          const int octet = i / kPanels;
          const int offset = step * Config::kDepth + i % kPanels * Buffer<Config>::kLineElements;
          // A ticket's rows come in multiples of kWave.
          if (i % (kWave / 8 * kPanels) == 0 && octet * 8 >= rows) break;
          copy_async(Own::place(filler.buffer().inputs[i % kPanels], octet), starts[octet] + offset,
                     kElementBytes * piece_length<Config>(product, k + offset));
        }
        arrive_after_copies(filler.full());
      }
    }
  }

  // The same for the rare tile with a row that is out of range, and so reads zeros.
  template <typename Filler>
  DEVICE static void copy_with_zeros(const Product& product, const Strip<Config>& strip, int rows,
                                     Filler& filler) {
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, filler.advance()) {
      filler.begin(strip, step);
#pragma unroll 1
      for (int i = 0; i < ceil_div(rows, 8) * kPanels; ++i) {
        const auto* start = strip.ticket.inputs[Own::line(i / kPanels)];
        const int k = Own::k(step, i % kPanels);
        copy_async(Own::place(filler.buffer().inputs[i % kPanels], i / kPanels), advance(start, k),
                   start ? kElementBytes * piece_length<Config>(product, k) : 0);
      }
      arrive_after_copies(filler.full());
    }
  }

  // Where the ring holds whole strips, each buffer still has its rows from the lap before.
  template <typename Filler>
  DEVICE static void keep(const Product& product, const Strip<Config>& strip, Filler& filler) {
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, filler.advance()) {
      filler.begin(strip, step);
      arrive(filler.full());
    }
  }
};
