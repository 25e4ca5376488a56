// MFMA for the attention loop, with the members of attention/mma.cuh. Keys and columns take the
// side of the instruction along which a lane has four sums, for that is how it wants an operand
// too.
#pragma once

#include "atoms/fragment.cuh"
#include "attention/pages.cuh"
#include "intrinsics/hip.cuh"

template <typename Config>
struct MfmaSquares {
  using Fragment = AmdFragment;
  static constexpr Format kFormat = Config::Product::kFormat;
  static constexpr int kOwnRows = Fragment::kOwnRows;
  static constexpr int kPartners = 48;

  struct Sums {
    DEVICE float& at(int row, int column) { return sums[Fragment::index(column, row)]; }
    float sums[Fragment::kSums];
  };

  DEVICE static int row(int own) { return Fragment::row(own); }
  DEVICE static int column(int own) { return Fragment::first_line() + column_offset(own); }
  DEVICE static constexpr int column_offset(int own) { return Fragment::line_offset(own); }
  DEVICE static int lane_with(int row) { return (lane_index() & kPartners) + row; }

  struct Left {
    DEVICE u32& pair(int /*row*/, int number) { return words[number]; }
    u32 words[2];
  };

  using Right = Quad;

  DEVICE static Right read_keys(Lines lines, int key, int k) {
    return reinterpret_cast<const Quad*>(
        lines.in_square(key, k, row(0), column(0) / 8))[column(0) % 8 / 4];
  }

  // CDNA 2 and 3 have no load that transposes.
  DEVICE static Right read_values(Lines lines, int key, int first_column) {
    Right right = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u16 element = reinterpret_cast<const u16*>(
          lines.in_square(key, first_column, column(i), row(0) / 8))[row(0) % 8];
      right.words[i / 2] |= u32(element) << i % 2 * 16;
    }
    return right;
  }

  DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
    multiply_16x16x16<kFormat>(sums.sums, right.words, left.words);
  }

  DEVICE static void multiply_alike(Sums& sums, const Left& left, u32 pair) {
    multiply(sums, left, {{pair, pair}});
  }

  DEVICE static int gather_piece(Piece& piece) {
    trade_words<16, 2>(piece);
    return lane_index() / 16 % 2 * 16 + lane_index() / 32 * 8;
  }

  DEVICE static float whole(float sum) { return sum + 0.0f; }

  // Through registers, so a copy has ended by the next barrier.
  DEVICE static void copy_piece(Piece* to, const void* from, bool is_wanted) {
    *to = load_piece(from, is_wanted);
  }
  DEVICE static void commit_pieces() {}
  template <int kPending>
  DEVICE static void wait_for_pieces() {}
};
