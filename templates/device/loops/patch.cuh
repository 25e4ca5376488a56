// How a team of waves shares one tile, in the main loops that give each tile a team of its own.
//
// The waves form a grid of Config::kRowWaves by kColumnWaves. Each has a patch of fragments:
// kSlices of them along the weights' lines, by kBands along the rows.
#pragma once

#include "tile.cuh"

template <typename Config>
DEVICE int team_thread() {
  return u32(thread_index()) % Config::kTeamThreads;
}

template <typename Config>
struct Patch {
  using Fragment = typename Config::Atom::Fragment;
  static constexpr int kDots = Config::Product::kDots;
  static constexpr int kColumnWaves = Config::kTeamThreads / kWave / Config::kRowWaves;
  static constexpr int kColumns = Config::kColumns / kColumnWaves;
  static constexpr int kSlices = kColumns * kDots / Fragment::kLines;
  static constexpr int kBands = ceil_div(Config::kRows, Fragment::kRows* Config::kRowWaves);
  static constexpr int kOwnRows = minimum(Config::kRows, Fragment::kOwnRows);  // In a band.
  static constexpr int kOwnColumns = kSlices * Fragment::kOwnLines / kDots;
  static_assert(kSlices * Fragment::kLines * kColumnWaves == Config::kColumns * kDots);

  using Sums = float[kSlices][kBands][Fragment::kSums];

  // The weights' lines go to the dots in turn, a run each, so that a lane holds all of an element's
  // sums. These give a line's dot, and its column in the tile.
  DEVICE static constexpr int dot_of(int line) { return line / Fragment::kLineRun % kDots; }
  DEVICE static constexpr int column_of(int line) {
    return line / (Fragment::kLineRun * kDots) * Fragment::kLineRun + line % Fragment::kLineRun;
  }

  // The same order, among the lines of one lane.
  DEVICE static constexpr int own_dot_of(int own_line) {
    return own_line / Fragment::kNeighbours % kDots;
  }
  DEVICE static constexpr int own_column_of(int own_line) {
    return own_line / (Fragment::kNeighbours * kDots) * Fragment::kNeighbours +
           own_line % Fragment::kNeighbours;
  }

  DEVICE static float sum(const Sums& sums, int dot, int own_column, int band, int own_row) {
    constexpr int kRun = Fragment::kNeighbours;
    const int line = (own_column / kRun * kDots + dot) * kRun + own_column % kRun;
    return sums[line / Fragment::kOwnLines][band]
               [Fragment::index(line % Fragment::kOwnLines, own_row)];
  }

  DEVICE static int first_line() { return column_wave() * kSlices * Fragment::kLines; }

  DEVICE static int column(const Tile& tile, int own_column) {
    return tile.column + column_wave() * kColumns + Fragment::line_offset(own_column) +
           Fragment::first_line();
  }

  // Waves take alternate bands, so that they share a short tile's epilogue evenly.
  DEVICE static int first_row(int band) {
    return (band * Config::kRowWaves + (Config::kRowWaves > 1 ? wave() / kColumnWaves : 0)) *
           Fragment::kRows;
  }
  DEVICE static int row(int band, int own_row) { return first_row(band) + Fragment::row(own_row); }

  // Whether a tile of `rows` has no use for this band and the later ones.
  DEVICE static bool is_spare(int band, int rows) {
    return Config::Atom::kSkipsSpareBands && band > 0 && band % 2 == 0 && first_row(band) >= rows;
  }

 private:
  DEVICE static int wave() { return team_thread<Config>() / kWave; }
  DEVICE static int column_wave() { return Config::kRowWaves > 1 ? wave() % kColumnWaves : wave(); }
};

// Multiplies one step in ascending order, and shows the carry each place where a block may end.
template <typename Config, typename Weights, typename Inputs, typename Carry>
DEVICE void multiply_step(const Weights& weights, const Inputs& inputs, int step, int rows,
                          typename Patch<Config>::Sums& sums, Carry& carry) {
#pragma unroll
  for (int first = 0; first < Config::kDepth; first += Carry::kRun) {
#pragma unroll
    for (int k = first; k < first + Carry::kRun; k += Config::Atom::kDepth) {
      Config::Atom::multiply(weights, inputs, k, rows, sums);
    }
    carry.after_run(step * Config::kDepth + first, sums);
  }
}
