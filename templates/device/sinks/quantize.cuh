// The sink that also does the next stage, where that only quantises each row of a strip. The
// results are staged, and only their codes and scales reach memory.
#pragma once

#include "sinks/staged.cuh"

template <typename Config>
class QuantizeSink : public Staging<Config, true> {
  using Product = ProductOf<Config>;
  using Staged = Staging<Config, true>;
  static constexpr int kOwn = 2 * kPieceResults;  // Results of a lane, which make a piece of codes.
  static constexpr int kRunLanes = Config::kStrip / kOwn;

 public:
  DEVICE void take(const StripResults<Config>& strip, typename Staged::Shared&,
                   Buffer<Config>& buffer) {
    Staged::in_turns(strip, Staged::area(buffer, strip.atom.consumer()),
                     [&](int first) { quantize_rows(strip, first, buffer); });
  }

 private:
  DEVICE static void quantize_rows(const StripResults<Config>& strip, int first,
                                   Buffer<Config>& buffer) {
    constexpr int kRowsPerPass = Config::kConsumers * kGroupThreads / kRunLanes;
    const int piece = lane_index() % kRunLanes * 2;
    const Piece* staged = Staged::area(buffer, piece / Staged::kRowPieces);
    const int column = strip.strip_column + piece * kPieceResults;
#pragma unroll
    for (int top = first; top < minimum(first + Staged::kRows, Config::kRows);
         top += kRowsPerPass) {
      const int row = top + (strip.atom.wave() * kWave + lane_index()) / kRunLanes;
      const int own = minimum(row, strip.rows - 1);
      if (top >= strip.rows) break;
      quantize_run(strip.product, strip.ticket.rows[own].index, column, row < strip.rows,
                   {staged[Staged::place(own, piece % Staged::kRowPieces)],
                    staged[Staged::place(own, piece % Staged::kRowPieces + 1)]});
    }
  }

  // A whole wave calls it, and kRunLanes neighbours share a row.
  DEVICE static void quantize_run(const Product& product, int row, int column, bool row_exists,
                                  const Piece (&results)[2]) {
    const auto result = [&](int i) { return u16(results[i / 8].words[i % 8 / 2] >> (i % 2 * 16)); };
    const bool exists = column < product.columns();

    float peaks[2] = {product.peak_term(result(0)), product.peak_term(result(1))};
#pragma unroll
    for (int i = 2; i < kOwn; ++i) {
      peaks[i % 2] = maximum(peaks[i % 2], product.peak_term(result(i)));
    }
    float peak = exists ? maximum(peaks[0], peaks[1]) : float_of(0xff800000);
#pragma unroll
    for (int distance = 1; distance < kRunLanes; distance *= 2) {
      peak = maximum(peak, float_of(shuffle(bits_of(peak), lane_index() ^ distance)));
    }

    const typename Product::Run run = product.run(peak);
    Piece codes;
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      codes.words[i / 4] = product.code_pair(result(i), result(i + 1), run) |
                           product.code_pair(result(i + 2), result(i + 3), run) << 16;
    }
    if (!exists || !row_exists) return;
    store_piece(product.codes(row) + column, codes);
    if (lane_index() % kRunLanes == 0) product.store_scale(row, u32(column) / Config::kStrip, peak);
  }
};
