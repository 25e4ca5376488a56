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
  static constexpr u32 kOnes = kIsBf16 ? 0x3f803f80 : 0x3c003c00;
  using Scores = Sums[kKeySquares];

  DEVICE Softmax(const Product& product, const Row (&rows)[kOwnRows])
      : product_(product), rows_(rows) {
    bool decays = false;
#pragma unroll
    for (const Row& row : rows) decays |= product.kept_at_rest(row) != 1.0f;
    may_rest_ = Product::kMayRest && lanes_where(decays) == 0;
  }

  DEVICE void begin_segment() {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) peaks[row] = product_.first_peak(rows_[row]);
    masses = {};
#pragma unroll
    for (Sums& part : parts) part = {};
  }

  // A block's four steps in a row. A loop that overlaps them with products takes them one by one.
  template <bool kMasks>
  DEVICE void weigh(Scores& scores, i64 block) {
    if (find_bests<kMasks>(scores, block)) move_peaks();
    find_exponents(scores, block, scores);
    find_weights<kMasks>(scores);
  }

  // This touches nothing that the block before may still be using, and tells whether move_peaks()
  // is needed. A row's best is one of its lanes' bests, so if none of those would move its peak,
  // they needn't be compared.
  template <bool kMasks>
  DEVICE bool find_bests(Scores& scores, i64 block) {
    bool moves = !may_rest_;
    if (kMasks) seen_ = 0;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const Row& own_row = rows_[row];
      takes_turn_[row] = !kMasks || RowTile<Config>::blocks_of(product_, own_row).has(block);
      const u32 seen = !kMasks ? ~0u : takes_turn_[row] ? seen_by(own_row, block) : 0;
      if (kMasks) seen_ |= seen << row * kRowShift;
      float bests[2];  // Two chains are shorter than one.
#pragma unroll
      for (int own = 0; own < 16; ++own) {
        float& score = scores[own / 4].at(row, own % 4);
        score = product_.score(own_row, block, member(own), Atom::whole(score));
        const float rank = seen >> bit_of(own) & 1
                               ? product_.rank(own_row, block, member(own), score)
                               : float_of(0xff800000);
        bests[own % 2] = own < 2 ? rank : maximum(bests[own % 2], rank);
      }
      bests_[row] = maximum(bests[0], bests[1]);
      const float peak = old_peaks_[row] = peaks[row];
      moves |= bits_of(product_.raise(own_row, peak, bests_[row])) != bits_of(peak);
      moves |= peak - peak != 0.0f;
    }
    return lanes_where(moves) != 0;
  }

  // A row that takes no turn in this block keeps all that it has.
  DEVICE void move_peaks() {
#pragma unroll
    for (int mask = 1; mask < kWave; mask *= 2) {
      if (!(mask & Atom::kPartners)) continue;
#pragma unroll
      for (float& best : bests_)
        best = maximum(best, float_of(shuffle(bits_of(best), lane_index() ^ mask)));
    }
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const float factor = product_.kept(rows_[row], peaks[row], bests_[row]);
      const float kept = takes_turn_[row] ? factor : 1.0f;
      if (takes_turn_[row]) peaks[row] = product_.raise(rows_[row], peaks[row], bests_[row]);
      masses.at(row, 0) *= kept;
#pragma unroll
      for (int own = 0; own < 4 * kSquares; ++own) parts[own / 4].at(row, own % 4) *= kept;
    }
  }

  DEVICE void find_exponents(Scores& scores, i64 block, Scores& exponents) const {
#pragma unroll
    for (int i = 0; i < 16 * kOwnRows; ++i) {
      const int row = i / 16;
      exponents[i % 16 / 4].at(row, i % 4) =
          product_.exponent(rows_[row], block, member(i % 16), scores[i % 16 / 4].at(row, i % 4),
                            old_peaks_[row], bests_[row], peaks[row]);
    }
  }

  template <bool kMasks>
  DEVICE void find_weights(Scores& exponents) {
    const auto weight = [&](int i) {
      const float value = product_.weight(exponents[i % 16 / 4].at(i / 16, i % 4));
      return !kMasks || seen_ >> (i / 16 * kRowShift + bit_of(i % 16)) & 1 ? value : 0.0f;
    };
#pragma unroll
    for (int i = 0; i < 16 * kOwnRows; i += 2) {
      weights[i % 16 / 4].pair(i / 16, i % 4 / 2) =
          round_pair<Product::kFormat>(weight(i), weight(i + 1));
    }
  }

  // Adds the block's values, a square at a time.
  DEVICE void add(Lines values) {
    add_masses();
#pragma unroll
    for (int key = 0; key < kKeySquares; ++key) {
#pragma unroll
      for (int square = 0; square < kSquares; ++square)
        Atom::multiply(parts[square], weights[key],
                       Atom::read_values(values, key * 16, square * 16));
    }
#pragma unroll
    for (int square = 0; square < kSquares; ++square) finish(parts[square]);
  }

  // A weight of 0 doesn't hide a NaN or an infinity that another row sees. So here each row gets
  // values that are masked for it alone.
  // Registers have no run-time index, so the squares move round to take the first place in turn.
  DEVICE void add_with_care(Lines values) {
    add_masses();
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

  // In one of so many parts of the values. Adding 1 to an exponent of all ones carries into the
  // sign's place.
  DEVICE static bool has_non_finite(Lines values, int part = 0, int part_count = 1) {
    constexpr u32 kExponents = kIsBf16 ? 0x7f807f80 : 0x7c007c00;
    constexpr u32 kLowest = kIsBf16 ? 0x00800080 : 0x04000400;
    const int pieces = kBlockKeys * Product::kColumns / 8 / part_count;
    u32 carries = 0;
#pragma unroll 4
    for (int first = 0; first < pieces; first += kWave) {
      const Piece piece = values.start[part * pieces + first + lane_index()];
#pragma unroll
      for (int i = 0; i < 4; ++i) carries |= (piece.words[i] & kExponents) + kLowest;
    }
    return lanes_where((carries & 0x80008000) != 0) != 0;
  }

  float peaks[kOwnRows];
  Sums masses;  // In column 0.
  Sums parts[kSquares];
  Left weights[kKeySquares];

 private:
  DEVICE static int member(int own) { return own / 4 * 16 + Atom::column(own % 4); }

  // A lane's keys come in short runs. A mask leaves its first eight where they are in the block,
  // and has the other eight in the gaps, and then those of the next row. So it takes no gathering.
  static constexpr int kKeyRun = Atom::column_offset(2) == 2 ? 4 : 2;
  static constexpr int kRowShift = 2 * kKeyRun;
  DEVICE static constexpr int bit_of(int own) {
    return own % 8 / 4 * 16 + Atom::column_offset(own % 4) + own / 8 * kKeyRun;
  }

  DEVICE u32 seen_by(const Row& row, i64 block) const {
    u32 first_eight = 0;
#pragma unroll
    for (int own = 0; own < 8; ++own) first_eight |= 1u << bit_of(own);
    const u64 keys = product_.keys(row).in_block(block) >> member(0);
    u32 seen = (u32(keys) & first_eight) | (u32(keys >> 32) & first_eight) << kKeyRun;
#pragma unroll
    for (int own = 0; own < 16; ++own)
      seen &= ~(u32(!product_.pattern(row, block, member(own))) << bit_of(own));
    return seen;
  }

  DEVICE void add_masses() {
#pragma unroll
    for (int key = 0; key < kKeySquares; ++key) Atom::multiply_alike(masses, weights[key], kOnes);
    finish(masses);
  }

  DEVICE static void finish(Sums& sums) {
#pragma unroll
    for (int own = 0; own < 4 * kOwnRows; ++own)
      sums.at(own / 4, own % 4) = Atom::whole(sums.at(own / 4, own % 4));
  }

  DEVICE void add_to_row(Sums& sums, int row, Lines values, int column) {
    const u32 seen = u32(shuffle(seen_, Atom::lane_with(row))) >> row * kOwnRows / 16 * kRowShift;
    Sums all_rows = sums;
#pragma unroll
    for (int key = 0; key < kKeySquares; ++key) {
      typename Atom::Right right = Atom::read_values(values, key * 16, column);
#pragma unroll
      for (int i = 0; i < 2 * kOwnRows; ++i) {
        const u32 pair = seen >> bit_of(key * 4 + i % 2 * 2);
        right.words[i] &= (pair & 1) * 0xffffu + (pair >> 1 & 1) * 0xffff0000u;
      }
      Atom::multiply(all_rows, weights[key], right);
    }
#pragma unroll
    for (int own = 0; own < 4 * kOwnRows; ++own) {
      if (Atom::row(own / 4) != row) continue;
      sums.at(own / 4, own % 4) = Atom::whole(all_rows.at(own / 4, own % 4));
    }
  }

  const Product& product_;
  const Row (&rows_)[kOwnRows];
  bool may_rest_;  // Whether a block that moves no finite peak scales nothing.
  float old_peaks_[kOwnRows];
  float bests_[kOwnRows];
  bool takes_turn_[kOwnRows];
  u32 seen_ = 0;  // Of the last block that had a mask: seen_by() for each of the lane's rows.
};
