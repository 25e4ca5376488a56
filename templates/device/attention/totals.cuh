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
  using Sums = typename Atom::Sums;
  static constexpr int kOwnRows = Atom::kOwnRows;
  static constexpr int kSquares = Softmax<Config>::kSquares;

 public:
  using Columns = Stash<Sums, kSquares, Config::kWaves * kWave, Config::kStashesTotals>;

  DEVICE TotalsSink(const Product& product, const Share<Config>& tile, const Row (&rows)[kOwnRows],
                    void* room)
      : product_(product), tile_(tile), rows_(rows), columns_(room) {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) totals_[row] = product.first_totals(rows[row]);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      Sums sums;
#pragma unroll
      for (int own = 0; own < 4 * kOwnRows; ++own) {
        sums.at(own / 4, own % 4) = product.first_total(rows[own / 4], column(square, own % 4));
      }
      columns_[square] = sums;
    }
  }

  // In the tile, of one of the lane's rows.
  DEVICE static int place(int row) { return thread_index() / kWave * 16 + Atom::row(row); }

  DEVICE void take(i64 segment, Softmax<Config>& softmax) {
    if constexpr (Config::kSpread > 1) {
      if (tile_.is_spread) return leave(segment, softmax);
    }
    join(segment, softmax);
  }

  DEVICE void store() {
    if (Config::kSpread > 1 && tile_.is_spread) return;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const bool exists = place(row) < tile_.rows;
      const int token = tile_.token(place(row));
      const int head = tile_.head(place(row));
      if constexpr (Product::kStoresPieces) {
        // A row's four lanes trade their results, until each has eight neighbours.
#pragma unroll
        for (int square = 0; square < kSquares; square += 2) {
          Piece piece;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int own = square * 4 + 2 * i;
            piece.words[i] = result(row, own) | u32(result(row, own + 1)) << 16;
          }
          const int first = square * 16 + Atom::gather_piece(piece);
          if (exists) *reinterpret_cast<Piece*>(product_.output(token, head, first)) = piece;
        }
      } else if (exists) {
#pragma unroll
        for (int own = 0; own < 4 * kSquares; ++own)
          *product_.output(token, head, column(own / 4, own % 4)) = result(row, own);
      }
    }
  }

 private:
  DEVICE typename Product::Output result(int row, int own) {
    return product_.finish(rows_[row], totals_[row], column(own / 4, own % 4),
                           columns_[own / 4].at(row, own % 4));
  }

  DEVICE void join(i64 segment, Softmax<Config>& softmax) {
    bool takes_turn[kOwnRows];
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row)
      takes_turn[row] = product_.segments(rows_[row]).has(segment);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      Sums sums = columns_[square];
#pragma unroll
      for (int own = 0; own < 4 * kOwnRows; ++own) {
        const int row = own / 4;
        float& total = sums.at(row, own % 4);
        const float next = product_.next_total(
            rows_[row], segment, totals_[row], softmax.peaks[row], softmax.masses.at(row, 0),
            column(square, own % 4), total, softmax.parts[square].at(row, own % 4));
        total = takes_turn[row] ? next : total;
      }
      columns_[square] = sums;
    }
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (!takes_turn[row]) continue;
      totals_[row] = product_.next_totals(rows_[row], segment, totals_[row], softmax.peaks[row],
                                          softmax.masses.at(row, 0));
    }
  }

  DEVICE void leave(i64 segment, Softmax<Config>& softmax) const {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const Range segments = product_.segments(rows_[row]);
      if (place(row) >= tile_.rows || !segments.has(segment)) continue;
      float* slot =
          Slots<Config>::first_of(product_, tile_.token(place(row)), tile_.head(place(row))) +
          (segment - segments.first) * Slots<Config>::kFloats;
      if (Atom::column(0) == 0) {
        slot[0] = softmax.peaks[row];
        slot[1] = softmax.masses.at(row, 0);
      }
#pragma unroll
      for (int own = 0; own < 4 * kSquares; ++own) {
        slot[Config::kSlotHeader + column(own / 4, own % 4)] =
            softmax.parts[own / 4].at(row, own % 4);
      }
    }
  }

  DEVICE static int column(int square, int own) { return square * 16 + Atom::column(own); }

  const Product& product_;
  const Share<Config>& tile_;
  const Row (&rows_)[kOwnRows];
  typename Product::Totals totals_[kOwnRows];
  Columns columns_;
};
