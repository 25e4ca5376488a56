// The sink of the attention loop. It joins a wave's segments as they end and stores the results, or
// else leaves each segment in workspace.
#pragma once

#include "attention/share.cuh"
#include "attention/softmax.cuh"
#include "attention/stash.cuh"

template <typename Config>
class TotalsSink {
  using Product = ProductOf<Config>;
  using Row = typename Product::Row;
  using Atom = typename Config::Atom;
  static constexpr int kOwnRows = Atom::kOwnRows;
  static constexpr int kSquares = Softmax<Config>::kSquares;

  // A lane's columns of one row of a square. Neighbouring lanes' fall in different banks.
  struct alignas(16) Four {
    float values[4];
  };

 public:
  using Columns = Stash<Four, kOwnRows * kSquares, Config::kWaves * kWave, Config::kStashesTotals>;

  DEVICE TotalsSink(const Product& product, const Share<Config>& tile, const Row (&rows)[kOwnRows],
                    void* room)
      : product_(product), tile_(tile), rows_(rows), columns_(room) {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) totals_[row] = product.first_totals(rows[row]);
  }

  // In the tile, of one of the lane's rows.
  DEVICE static int place(int row) { return thread_index() / kWave * 16 + Atom::row(row); }

  DEVICE void take(i64 segment, Softmax<Config>& softmax) {
    const bool is_spread = Config::kSpread > 1 && shuffle(tile_.is_spread, 0) != 0;
    const bool is_first = lanes_where(segment == tile_.segments.first) != 0;
    const bool is_last = lanes_where(segment + 1 == tile_.segments.last) != 0;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (lanes_where(place(row) < tile_.rows) == 0) break;
      if (is_spread) {
        leave(row, segment, softmax);
      } else {
        join(row, segment, softmax, is_first, is_last);
      }
    }
  }

  // The same in fewer steps, for a segment that all the wave's rows have, in a tile that isn't
  // spread, and that isn't the last. Returns whether this is one.
  template <bool kIsFirst>
  DEVICE bool take_inner(i64 segment, Softmax<Config>& softmax) {
    bool is_odd = Config::kSpread > 1 && tile_.is_spread;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) is_odd |= !product_.segments(rows_[row]).has(segment);
    if (lanes_where(is_odd) != 0) return false;
#pragma unroll
    for (int at = 0; at < kOwnRows * kSquares; ++at) {
      const int row = at / kSquares;
      const int square = at % kSquares;
      columns_[at] = joined(row, square, segment, softmax,
                            kIsFirst ? first_four(row, square) : Four(columns_[at]));
    }
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) join_row(row, segment, softmax);
    return true;
  }

  // The last segment has stored the results, unless there was none.
  DEVICE void finish() const {
    if (!tile_.segments.is_empty()) return;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (place(row) >= tile_.rows) continue;
#pragma unroll 1
      for (int own = 0; own < 4 * kSquares; ++own) {
        const int at = column(own / 4, own % 4);
        *output(row, at) =
            product_.finish(rows_[row], totals_[row], at, product_.first_total(rows_[row], at));
      }
    }
  }

 private:
  DEVICE static int column(int square, int own) { return square * 16 + Atom::column(own); }

  DEVICE typename Product::Output* output(int row, int column) const {
    return product_.output(tile_.token(place(row)), tile_.head(place(row)), column);
  }

  DEVICE Four first_four(int row, int square) const {
    Four four;
#pragma unroll
    for (int own = 0; own < 4; ++own)
      four.values[own] = product_.first_total(rows_[row], column(square, own));
    return four;
  }

  // These need the row's totals as they were, so join_row() follows them.
  DEVICE Four joined(int row, int square, i64 segment, Softmax<Config>& softmax, Four four) const {
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      four.values[own] = product_.next_total(rows_[row], segment, totals_[row], softmax.peaks[row],
                                             softmax.masses.at(row, 0), column(square, own),
                                             four.values[own], softmax.parts[square].at(row, own));
    }
    return four;
  }

  DEVICE void join_row(int row, i64 segment, Softmax<Config>& softmax) {
    totals_[row] = product_.next_totals(rows_[row], segment, totals_[row], softmax.peaks[row],
                                        softmax.masses.at(row, 0));
  }

  DEVICE void join(int row, i64 segment, Softmax<Config>& softmax, bool is_first, bool is_last) {
    Four totals[kSquares];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) totals[square] = first_four(row, square);
    if (!is_first) {
#pragma unroll
      for (int square = 0; square < kSquares; ++square)
        totals[square] = columns_[row * kSquares + square];
    }
    if (product_.segments(rows_[row]).has(segment)) {
#pragma unroll
      for (int square = 0; square < kSquares; ++square)
        totals[square] = joined(row, square, segment, softmax, totals[square]);
      join_row(row, segment, softmax);
    }
    if (is_last) return store(row, totals);
#pragma unroll
    for (int square = 0; square < kSquares; ++square)
      columns_[row * kSquares + square] = totals[square];
  }

  DEVICE void store(int row, const Four (&totals)[kSquares]) const {
    const bool exists = place(row) < tile_.rows;
    if constexpr (Product::kStoresPieces) {
      const auto result = [&](int own) {
        return product_.unrounded(rows_[row], totals_[row], column(own / 4, own % 4),
                                  totals[own / 4].values[own % 4]);
      };
      typename Product::Output* line = output(row, 0);
      // A row's four lanes trade their results, until each has eight neighbours.
#pragma unroll
      for (int square = 0; square < kSquares; square += 2) {
        Piece piece;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = square * 4 + 2 * i;
          piece.words[i] = round_pair<Product::kFormat>(result(own), result(own + 1));
        }
        const int first = square * 16 + Atom::gather_piece(piece);
        if (exists) *reinterpret_cast<Piece*>(line + first) = piece;
      }
    } else if (exists) {
#pragma unroll
      for (int own = 0; own < 4 * kSquares; ++own) {
        const int at = column(own / 4, own % 4);
        *output(row, at) =
            product_.finish(rows_[row], totals_[row], at, totals[own / 4].values[own % 4]);
      }
    }
  }

  DEVICE void leave(int row, i64 segment, Softmax<Config>& softmax) const {
    if constexpr (Config::kSpread > 1) {
      const Range segments = product_.segments(rows_[row]);
      if (place(row) >= tile_.rows || !segments.has(segment)) return;
      float* slot =
          Slots<Config>::first_of(product_, tile_.token(place(row)), tile_.head(place(row))) +
          (segment - segments.first) * Slots<Config>::kFloats;
      const auto put = [&](int at, float first, float second) {
        *reinterpret_cast<Quad*>(slot + at) = {{bits_of(first), bits_of(second)}};
      };
      if (Atom::column(0) == 0) put(0, softmax.peaks[row], softmax.masses.at(row, 0));
#pragma unroll
      for (int own = 0; own < 4 * kSquares; own += 2) {
        auto& part = softmax.parts[own / 4];
        put(Config::kSlotHeader + column(own / 4, own % 4), part.at(row, own % 4),
            part.at(row, own % 4 + 1));
      }
    }
  }

  const Product& product_;
  const Share<Config>& tile_;
  const Row (&rows_)[kOwnRows];
  typename Product::Totals totals_[kOwnRows];
  Columns columns_;
};
