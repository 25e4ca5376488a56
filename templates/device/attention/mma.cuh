// mma.sync for the attention loop. Rows take the instruction's 16-wide side, where a product's sums
// lie just as the next product wants its operand.
#pragma once

#include "atoms/fragment.cuh"
#include "attention/pages.cuh"
#include "intrinsics/cuda.cuh"

// A square is 16 rows by 16 columns. A lane has 4 columns of each of kOwnRows rows.
template <typename Config>
struct MmaSquares {
  using Fragment = NvidiaFragment;
  static constexpr Format kFormat = Config::Product::kFormat;
  static constexpr int kOwnRows = Fragment::kOwnLines;
  static constexpr int kPartners = 3;  // Lanes that differ in these bits have the same rows.

  struct alignas(16) Sums {
    DEVICE float& at(int row, int column) {
      return halves[column / 2][Fragment::index(row, column % 2)];
    }
    float halves[2][Fragment::kSums];
  };

  // Of the lane's own.
  DEVICE static int row(int own) { return Fragment::first_line() + Fragment::line_offset(own); }
  DEVICE static int column(int own) { return Fragment::row(0) + column_offset(own); }
  DEVICE static constexpr int column_offset(int own) { return own / 2 * Fragment::kRows + own % 2; }
  // The lane that has these same columns of a row.
  DEVICE static int lane_with(int row) { return row % 8 * 4 + Fragment::row_lane(); }

  // A square of 16-bit floats. Its rows lie as sums do, two columns to a word.
  struct alignas(16) Left {
    DEVICE u32& pair(int row, int number) { return words[number * kOwnRows + row]; }
    u32 words[4];
  };

  // Word i has the terms column(i % 2 * 2) and the next.
  struct Right {
    u32 words[4];
  };

  // Of the 16 keys from `key`, and the 16 elements from `k`.
  DEVICE static Right read_keys(Lines lines, int key, int k) {
    const int matrix = lane_index() / 8;
    Right right;
    load_matrices(right.words,
                  lines.in_square(key, k, matrix / 2 * 8 + lane_index() % 8, matrix % 2));
    return right;
  }

  // Of the 16 lines from `row`.
  DEVICE static Left read_rows(Lines lines, int row, int k) {
    Left left;
    load_matrices(left.words, lines.in_square(row, k, lane_index() % 16, lane_index() / 16));
    return left;
  }

  DEVICE static Right read_values(Lines lines, int key, int column) {
    const int matrix = lane_index() / 8;
    Right right;
    load_matrices_transposed(
        right.words, lines.in_square(key, column, matrix % 2 * 8 + lane_index() % 8, matrix / 2));
    return right;
  }

  DEVICE static void multiply(Sums& sums, const Left& left, const Right& right) {
    multiply_16x8x16<kFormat>(sums.halves[0], left.words, right.words[0], right.words[1]);
    multiply_16x8x16<kFormat>(sums.halves[1], left.words, right.words[2], right.words[3]);
  }

  // Multiplies by a square whose elements are all alike. Only column 0 of the sums is kept.
  DEVICE static void multiply_alike(Sums& sums, const Left& left, u32 pair) {
    multiply_16x8x16<kFormat>(sums.halves[0], left.words, pair, pair);
  }

  // From the lane's pairs of two squares, makes eight neighbouring columns. Returns the first.
  DEVICE static int gather_piece(Piece& piece) {
    trade_words<1, 1>(piece);
    trade_words<2, 2>(piece);
    return Fragment::row_lane() * 8;
  }

  // The dot that a finished sum stands for.
  DEVICE static float whole(float sum) { return sum; }

  DEVICE static void copy_piece(Piece* to, const void* from, bool is_wanted) {
    copy_async(to, from, is_wanted ? 16 : 0);
  }
  DEVICE static void commit_pieces() { commit_copies(); }
  template <int kPending>
  DEVICE static void wait_for_pieces() {
    wait_for_copies<kPending>();
  }
};
