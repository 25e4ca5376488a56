// The carry of the attention loop: one segment's softmax, for a wave's 16 rows. A block's scores
// are born in registers, become its weights there, and go straight back into the matrix unit.
#pragma once

#include "attention/pages.cuh"
#include "attention/runs.cuh"

template <typename Config>
class Softmax {
  using Product = ProductOf<Config>;
  using Row = typename Product::Row;
  using Atom = typename Config::Atom;
  using Sums = typename Atom::Sums;
  using Left = typename Atom::Left;
  static constexpr int kOwnRows = Atom::kOwnRows;
  static constexpr int kKeySquares = kBlockKeys / 16;
  static constexpr bool kIsBf16 = Product::kFormat == Format::BF16;

 public:
  static constexpr int kSquares = Product::kColumns / 16;

  DEVICE Softmax(const Product& product, const Row (&rows)[kOwnRows])
      : product_(product), rows_(rows) {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) peaks[row] = product.first_peak(rows[row]);
  }

  // Finds a block's weights, and scales what went before to match them.
  template <typename Queries>
  DEVICE void weigh(Queries& queries, Lines keys, i64 block, bool is_open) {
    Sums scores[kKeySquares];
    Config::Products::find_scores(scores, queries, keys);
    float kept[kOwnRows];
    if (is_open) {
      weigh_rows<false>(scores, block, kept);
    } else {
      weigh_rows<true>(scores, block, kept);
    }
    scale(kept);
  }

  DEVICE void add(Lines values, bool is_open) {
#pragma unroll
    for (int key = 0; key < kKeySquares; ++key) {
      Atom::multiply_alike(masses, weights_[key], kIsBf16 ? 0x3f803f80 : 0x3c003c00);
    }
    finish(masses);
    if (!is_open && has_non_finite(values)) return add_row_by_row(values);
    Config::Products::add_values(parts, weights_, values);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) finish(parts[square]);
  }

  float peaks[kOwnRows];
  Sums masses = {};  // In column 0.
  Sums parts[kSquares] = {};

 private:
  DEVICE static int member(int own) { return own / 4 * 16 + Atom::column(own % 4); }

  // A bit for each of the lane's 16 keys.
  DEVICE u32 seen_by(const Row& row, i64 block) const {
    // One shift by the lane's first key leaves only constant ones.
    const u64 keys = product_.keys(row).in_block(block) >> member(0);
    u32 seen = 0;
#pragma unroll
    for (int own = 0; own < 16; ++own) {
      const bool is_inside = (keys >> (own / 4 * 16 + Atom::column_offset(own % 4)) & 1) != 0;
      seen |= u32(is_inside && product_.pattern(row, block, member(own))) << own;
    }
    return seen;
  }

  // A row that takes no turn in this block keeps all that it has.
  template <bool kMasks>
  DEVICE void weigh_rows(Sums (&scores)[kKeySquares], i64 block, float (&kept)[kOwnRows]) {
    if (kMasks) seen_ = 0;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const Row& own_row = rows_[row];
      const bool takes_turn = !kMasks || RowTile<Config>::blocks_of(product_, own_row).has(block);
      const u32 seen = !kMasks ? 0xffff : takes_turn ? seen_by(own_row, block) : 0;
      if (kMasks) seen_ |= seen << 16 * row;
      const float none = float_of(0xff800000);
      float best = none;
#pragma unroll
      for (int own = 0; own < 16; ++own) {
        float& score = scores[own / 4].at(row, own % 4);
        score = product_.score(own_row, block, member(own), Atom::whole(score));
        const float rank =
            seen >> own & 1 ? product_.rank(own_row, block, member(own), score) : none;
        best = own == 0 ? rank : maximum(best, rank);
      }
#pragma unroll
      for (int mask = 1; mask < kWave; mask *= 2) {
        if (mask & Atom::kPartners)
          best = maximum(best, float_of(shuffle(bits_of(best), lane_index() ^ mask)));
      }
      const auto weight = [&](int own) {
        const float value = product_.weight(own_row, block, member(own),
                                            scores[own / 4].at(row, own % 4), peaks[row], best);
        return seen >> own & 1 ? value : 0.0f;
      };
#pragma unroll
      for (int own = 0; own < 16; own += 2) {
        weights_[own / 4].pair(row, own % 4 / 2) =
            round_pair<Product::kFormat>(weight(own), weight(own + 1));
      }
      kept[row] = takes_turn ? product_.kept(own_row, peaks[row], best) : 1.0f;
      if (takes_turn) peaks[row] = product_.raise(own_row, peaks[row], best);
    }
  }

  DEVICE void scale(const float (&kept)[kOwnRows]) {
    bool changes = false;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) changes |= kept[row] != 1.0f;
    if (lanes_where(changes) == 0) return;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      masses.at(row, 0) *= kept[row];
#pragma unroll
      for (int own = 0; own < 4 * kSquares; ++own) parts[own / 4].at(row, own % 4) *= kept[row];
    }
  }

  DEVICE static void finish(Sums& sums) {
#pragma unroll
    for (int own = 0; own < 4 * kOwnRows; ++own)
      sums.at(own / 4, own % 4) = Atom::whole(sums.at(own / 4, own % 4));
  }

  // Adding 1 to an exponent of all ones carries into the sign's place.
  DEVICE static bool has_non_finite(Lines values) {
    constexpr u32 kExponents = kIsBf16 ? 0x7f807f80 : 0x7c007c00;
    constexpr u32 kOnes = kIsBf16 ? 0x00800080 : 0x04000400;
    u32 carries = 0;
#pragma unroll 4
    for (int number = lane_index(); number < kBlockKeys * Product::kColumns / 8; number += kWave) {
      const Piece piece = values.start[number];
#pragma unroll
      for (int i = 0; i < 4; ++i) carries |= (piece.words[i] & kExponents) + kOnes;
    }
    return lanes_where((carries & 0x80008000) != 0) != 0;
  }

  // A weight of 0 doesn't hide a NaN or an infinity that another row sees. So each row gets values
  // that are masked for it alone.
  // Registers have no run-time index, so the squares move round to take the first place in turn.
  DEVICE void add_row_by_row(Lines values) {
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
      Sums first = parts[0];
#pragma unroll 1
      for (int row = 0; row < 16; ++row) add_to_row(first, row, values, square * 16);
#pragma unroll
      for (int i = 1; i < kSquares; ++i) parts[i - 1] = parts[i];
      parts[kSquares - 1] = first;
    }
  }

  DEVICE void add_to_row(Sums& sums, int row, Lines values, int column) {
    const u32 seen = u32(shuffle(seen_, Atom::lane_with(row))) >> row * kOwnRows / 16 * 16;
    Sums all_rows = sums;
#pragma unroll
    for (int key = 0; key < kKeySquares; ++key) {
      typename Atom::Right right = Atom::read_values(values, key * 16, column);
#pragma unroll
      for (int i = 0; i < 2 * kOwnRows; ++i) {
        const u32 pair = seen >> (key * 4 + i % 2 * 2);
        right.words[i] &= (pair & 1) * 0xffffu + (pair >> 1 & 1) * 0xffff0000u;
      }
      Atom::multiply(all_rows, weights_[key], right);
    }
#pragma unroll
    for (int own = 0; own < 4 * kOwnRows; ++own) {
      if (Atom::row(own / 4) != row) continue;
      sums.at(own / 4, own % 4) = Atom::whole(all_rows.at(own / 4, own % 4));
    }
  }

  const Product& product_;
  const Row (&rows_)[kOwnRows];
  Left weights_[kKeySquares];
  u32 seen_ = 0;  // Of the last block that had a mask: seen_by() for each of the lane's rows.
};
