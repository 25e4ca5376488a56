// The sink of the attention loop. It joins a wave's segments as they end and stores the results, or
// else leaves each segment in workspace.
#pragma once

#include "attention/parts.cuh"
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
  using Columns = Stash<Sums, kSquares, Config::kThreads, Config::kStashesTotals>;

  DEVICE TotalsSink(const Product& product, const RowTile<Config>& tile,
                    const Row (&rows)[kOwnRows], void* room)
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

  DEVICE void store() {
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (place(row) >= tile_.rows) continue;
#pragma unroll
      for (int own = 0; own < 4 * kSquares; own += 2) {
        const int first = column(own / 4, own % 4);
        const auto result = [&](int i) {
          return product_.finish(rows_[row], totals_[row], first + i,
                                 columns_[own / 4].at(row, own % 4 + i));
        };
        const auto output = [&](int i) {
          return product_.output(tile_.token(place(row)), tile_.head(place(row)), first + i);
        };
        if constexpr (Product::kStoresPairs) {
          *reinterpret_cast<u32*>(output(0)) = u16(result(0)) | u32(result(1)) << 16;
        } else {
          *output(0) = result(0);
          *output(1) = result(1);
        }
      }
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

 private:
  DEVICE static int column(int square, int own) { return square * 16 + Atom::column(own); }

  const Product& product_;
  const RowTile<Config>& tile_;
  const Row (&rows_)[kOwnRows];
  typename Product::Totals totals_[kOwnRows];
  Columns columns_;
};
