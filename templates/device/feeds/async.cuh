// Feeds mma.sync an operand by cp.async. One that isn't aligned is read an element at a time.
// 8-bit floats stay bytes in shared memory, and widen to f16 on their way to the matrix unit.
#pragma once

#include "feeds/lines.cuh"
#include "float8.cuh"
#include "intrinsics/cuda.cuh"

template <typename Config, typename Lines>
class AsyncFeed {
  using Product = ProductOf<Config>;
  static constexpr int kElementBytes = sizeof(typename Product::Element);
  static constexpr int kPieces = Config::kDepth / Product::kPieceElements;  // Of a line's step.
  static_assert(kPieces % 8 == 0);

 public:
  // One step in shared memory.
  using Buffer = Piece[Lines::kMost][kPieces];

  DEVICE explicit AsyncFeed(const Lines& lines) : product_(lines.product), own_(lines) {}

  // Starts this thread's copies of a step.
  DEVICE void start(Buffer& to, int step) const {
    const int piece = own_.piece();
    const int k = step * Config::kDepth + piece * Product::kPieceElements;
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      const int line = own_.line(pass);
      if (line >= own_.count) break;
      Piece* place = &to[line][swizzle(line, piece)];
      const int wanted = own_.starts[pass] ? piece_length<Config>(product_, k) : 0;
      if constexpr (Lines::kAligned) {
        copy_async(place, advance(own_.starts[pass], k), wanted * kElementBytes);
      } else {
        *place = read_piece(advance(own_.starts[pass], k * own_.stride), own_.stride, wanted);
      }
    }
  }

  // Four 8x8 matrices of 16-bit floats, as load_matrices gives them. Matrix m is the eight elements
  // from `k_of(m)` on, of the lines `line_of(m, 0)` to `line_of(m, 7)`.
  template <typename LineOf, typename KOf>
  DEVICE static void read(u32 (&to)[4], const Buffer& from, LineOf line_of, KOf k_of) {
    const auto piece_at = [&](int line, int k) {
      return &from[line][swizzle(line, k / Product::kPieceElements)];
    };
    const int lane = lane_index();
    if constexpr (kElementBytes == 2) {
      load_matrices(to, piece_at(line_of(lane / 8, lane % 8), k_of(lane / 8)));
    } else {
      // load_matrices would give a lane four neighbours, and Ampere's sums depend on k's order.
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int k = k_of(matrix);
        const auto* pairs = reinterpret_cast<const u16*>(piece_at(line_of(matrix, lane / 4), k));
        to[matrix] = widen_codes<Product::kFormat>(pairs[k % 16 / 2 + lane % 4]);
      }
    }
  }

  static constexpr bool kHasOddSteps = false;

  // A step as the atom reads it.
  DEVICE const Buffer& step_in(const Buffer& buffer, int /*step*/) const { return buffer; }

  // A wave's registers for two matrix instructions on each of its slices of the weights.
  template <int kSlices>
  DEVICE static void read_slices(u32 (&to)[kSlices][2][4], const Buffer& from, int k) {
    const int first_line = Patch<Config>::first_line();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        read(
            to[slice][half], from,
            [&](int matrix, int i) { return first_line + slice * 16 + matrix % 2 * 8 + i; },
            [&](int matrix) { return k + half * 16 + matrix / 2 * 8; });
      }
    }
  }

 private:
  using Own = OwnLines<Config, Lines, kPieces>;

  const Product& product_;
  Own own_;
};

template <typename Config>
using AsyncWeights = AsyncFeed<Config, WeightLines<Config>>;
template <typename Config>
using AsyncInputs = AsyncFeed<Config, InputLines<Config>>;
