// The sinks of a flipped strip, for aligned 16-bit outputs. A wave holds whole rows, so it needs no
// other wave: it stages a line of the cache for each of its rows, and stores whole pieces.
#pragma once

#include "sinks/chunks.cuh"

template <typename Config>
class FlippedStaging {
 protected:
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  using Fragment = typename Atom::Fragment;
  using Room = Piece[Fragment::kRows][kLinePieces];

 public:
  static constexpr bool kBorrowsBuffer = false;
  static constexpr bool kHasWave = false;
  struct Shared {
    Room rooms[Config::kConsumers * kGroupWaves];
    DEVICE void init() {}
  };

  struct Results {
    const Product& product;
    const Atom& atom;
    const typename Atom::Sums& sums;
    const Ticket<Config>& ticket;
    int strip_column;
    int rows;

    DEVICE const typename Product::Row& row(int place) const {
      return ticket.rows[minimum(place, rows - 1)];
    }

    // This lane's two neighbouring results in one row of a fragment.
    DEVICE u32 pair(const typename Product::Row& values, int own_row, int slice,
                    int fragment) const {
      const auto finish = [&](int line) {
        const int i = fragment * Fragment::kSums + Fragment::index(line, own_row);
        const int column = strip_column + Atom::column(slice, fragment, line);
        return product.finish(values, minimum(column, product.columns() - 1),
                              sums[Atom::part_of(0, slice)][i],
                              sums[Atom::part_of(Product::kDots - 1, slice)][i]);
      };
      return Product::narrow_pair(finish(0), finish(1));
    }
  };

 protected:
  // Stages this lane's pair of one row of a fragment.
  template <typename Bits>
  DEVICE static void put(Room& room, int own_row, int fragment, Bits pair) {
    constexpr int kPerPiece = sizeof(Piece) / sizeof(Bits);
    const int row = Fragment::row(own_row);
    const u32 number = fragment * Fragment::kLines / 2;
    Bits* piece = reinterpret_cast<Bits*>(&room[row][swizzle(row, number / kPerPiece)]);
    piece[number % kPerPiece + Fragment::line(0) / 2] = pair;
  }

  // `address` gives a row's first element, of which a piece holds kPerPiece.
  template <int kPerPiece, typename Address>
  DEVICE static void leave(const Results& strip, Room& room, int first_column, Address address) {
    constexpr int kPerPass = kWave / kLinePieces;
    const int piece = lane_index() % kLinePieces;
    const int column = first_column + piece * kPerPiece;
    wave_barrier();
#pragma unroll
    for (int pass = 0; pass < Fragment::kRows / kPerPass; ++pass) {
      const int row = pass * kPerPass + lane_index() / kLinePieces;
      const int place = strip.atom.wave_row() + row;
      const Piece staged = room[row][swizzle(row, piece)];
      auto* start = address(strip.row(place).index);
      if (place < strip.rows && column < strip.product.columns())
        store_piece(start + column, staged);
    }
    wave_barrier();
  }
};

template <typename Config>
class FlippedSink : public FlippedStaging<Config> {
  using Staged = FlippedStaging<Config>;
  using Atom = typename Config::Atom;
  using Fragment = typename Atom::Fragment;

 public:
  DEVICE void take(const typename Staged::Results& strip, typename Staged::Shared& shared,
                   Buffer<Config>&) {
    if (strip.atom.wave_row() >= strip.rows) return;
    auto& room = shared.rooms[strip.atom.wave()];
    const typename Config::Product::Row values[] = {strip.row(strip.atom.row(0)),
                                                    strip.row(strip.atom.row(1))};
#pragma unroll
    for (int first = 0; first < Config::kStrip / Fragment::kLines; first += kLinePieces) {
#pragma unroll
      for (int i = 0; i < kLinePieces * Fragment::kOwnRows; ++i) {
        const int fragment = first + i / 2;
        Staged::put(room, i % 2, i / 2,
                    strip.pair(values[i % 2], i % 2, fragment / Atom::kSliceFragments,
                               fragment % Atom::kSliceFragments));
      }
      Staged::template leave<kPieceResults>(strip, room,
                                            strip.strip_column + first * Fragment::kLines,
                                            [&](int row) { return strip.product.output(row); });
    }
  }
};

// It also does the next stage, where that only quantises each row of a strip. Four lanes hold a
// row.
template <typename Config>
class FlippedQuantizeSink : public FlippedStaging<Config> {
  using Staged = FlippedStaging<Config>;
  using Atom = typename Config::Atom;
  using Fragment = typename Atom::Fragment;
  static_assert(Config::kStrip == Atom::kSliceLines);

 public:
  DEVICE void take(const typename Staged::Results& strip, typename Staged::Shared& shared,
                   Buffer<Config>&) {
    if (strip.atom.wave_row() >= strip.rows) return;
    auto& room = shared.rooms[strip.atom.wave()];
    const auto& product = strip.product;
#pragma unroll
    for (int own_row = 0; own_row < Fragment::kOwnRows; ++own_row) {
      const auto values = strip.row(strip.atom.row(own_row));
      u32 pairs[Atom::kSliceFragments];
      float peak = float_of(0xff800000);
#pragma unroll
      for (int i = 0; i < Atom::kSliceFragments; ++i) {
        pairs[i] = strip.pair(values, own_row, 0, i);
        if (strip.strip_column + i * Fragment::kLines >= product.columns()) continue;
        peak = maximum(
            peak, maximum(product.peak_term(u16(pairs[i])), product.peak_term(pairs[i] >> 16)));
      }
#pragma unroll
      for (int distance = 1; distance < Fragment::Base::kRowLanes; distance *= 2) {
        peak = maximum(peak, float_of(shuffle(bits_of(peak), lane_index() ^ distance)));
      }
      const auto run = product.run(peak);
#pragma unroll
      for (int i = 0; i < Atom::kSliceFragments; ++i) {
        Staged::put(room, own_row, i, u16(product.code_pair(u16(pairs[i]), pairs[i] >> 16, run)));
      }
      if (Fragment::line(0) == 0 && strip.atom.row(own_row) < strip.rows) {
        product.store_scale(values.index, u32(strip.strip_column) / Config::kStrip, peak);
      }
    }
    Staged::template leave<sizeof(Piece)>(strip, room, strip.strip_column,
                                          [&](int row) { return product.codes(row); });
  }
};
