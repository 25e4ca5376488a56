// Where the sums of one matrix instruction lie in a wave's registers. Every part that needs to know
// which sum a register holds asks here.
#pragma once

#include "scalar.cuh"

// The sums of 16 weight lines by kRows rows. A lane holds kOwnRows neighbouring rows of kNeighbours
// neighbouring lines. Lanes count along the rows first. When they run out, they have covered a run
// of lines, and the pattern repeats on the next run.
template <int kAllRows, int kRowsOfLane, int kLinesTogether>
struct Fragment {
  static constexpr int kLines = 16;
  static constexpr int kRows = kAllRows;
  static constexpr int kOwnRows = kRowsOfLane;
  static constexpr int kNeighbours = kLinesTogether;
  static constexpr int kRowLanes = kRows / kOwnRows;
  static constexpr int kLineRun = kWave / kRowLanes * kNeighbours;
  static constexpr int kOwnLines = kLines / kLineRun * kNeighbours;
  static constexpr int kSums = kOwnLines * kOwnRows;

  // The register that holds the sum of this lane's `own_line` and `own_row`.
  DEVICE static constexpr int index(int own_line, int own_row) {
    return own_line * kOwnRows + own_row;
  }

  // Which of the kRowLanes sets of rows this lane holds, and which of them has a given row.
  DEVICE static int row_lane() { return lane_index() % kRowLanes; }
  DEVICE static constexpr u32 row_lane_of(u32 row) { return row % kRows / kOwnRows; }

  DEVICE static int row(int own_row) { return row_lane() * kOwnRows + own_row; }

  // A lane's own lines lie these distances from its first. They go on into the next fragments.
  DEVICE static int first_line() { return lane_index() / kRowLanes * kNeighbours; }
  DEVICE static constexpr int line_offset(int own_line) {
    return own_line / kNeighbours * kLineRun + own_line % kNeighbours;
  }
};

// Of mma.sync, and of each wave's share of wgmma. Lane 4l + r has the lines l and l + 8 of the rows
// 2r and 2r + 1.
using NvidiaFragment = Fragment<8, 2, 1>;

// Of wgmma with its operands flipped, where a wave's share is 16 rows by 8 lines. Lane 4r + l has
// the rows r and r + 8 of the lines 2l and 2l + 1.
struct FlippedFragment {
  using Base = NvidiaFragment;
  static constexpr int kRows = Base::kLines;
  static constexpr int kLines = Base::kRows;
  static constexpr int kOwnRows = Base::kOwnLines;
  static constexpr int kOwnLines = Base::kOwnRows;
  static constexpr int kSums = Base::kSums;

  DEVICE static constexpr int index(int own_line, int own_row) {
    return Base::index(own_row, own_line);
  }
  DEVICE static int row(int own_row) { return Base::first_line() + Base::line_offset(own_row); }
  DEVICE static int line(int own_line) { return Base::row(own_line); }
};

// Of MFMA. Lane 16q + r has the lines 4q to 4q + 3 of row r.
using AmdFragment = Fragment<16, 1, 4>;
