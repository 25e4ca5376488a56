// Cuts a stage into tiles: up to kRows rows of one group, by kColumns columns. A whole wave calls
// each function here, and all its lanes get the same answer.

constexpr int kElementBytes = sizeof(Element);
constexpr int kPieceElements = sizeof(Piece) / kElementBytes;

struct Tile {
  int group;
  int column;  // The first one.
  int rows;    // Negative when there is no such tile.
};

struct PlacedTile {
  Tile tile;
  int first = 0;          // The position of its first row, for Stage::row_at.
  bool is_apart = false;  // The blocks of its cluster have different weights.
};

DEVICE int column_tiles(const Stage& stage) { return ceil_div(stage.columns(), kColumns); }
DEVICE int step_count(const Stage& stage) { return ceil_div(stage.depth(), kDepth); }

// How many elements of the piece that starts at k exist.
DEVICE int piece_length(const Stage& stage, int k) {
  return kWholeSteps ? kPieceElements : maximum(0, minimum(stage.depth() - k, kPieceElements));
}

// Numbers the tiles of Dense and Sorted stages, group by group. The kCluster blocks of a cluster
// take one number together: the same columns, and a share of the rows each. But a group of at most
// kApartRows would leave each too little to do, so there they take all the rows, and columns apart.
class TileWalk {
 public:
  DEVICE explicit TileWalk(const Stage& stage) : stage_(stage) {
    int sum = 0;
#pragma unroll 8
    for (int i = 0; i < kPerLane; ++i) sum += numbers(size(lane_index() * kPerLane + i));
    through_lane_ = running_sum(sum);
  }

  DEVICE PlacedTile find(int number, int rank) const {
    const int lane = count_ones(lanes_where(through_lane_ <= number));
    if (lane == kWave) return {{0, 0, -1}};
    const int lower_lanes = shuffle(through_lane_, maximum(lane - 1, 0));
    int before = lane > 0 ? lower_lanes : 0;
    for (int group = lane * kPerLane;; group += kWave) {
      const int rows = size(group + lane_index());
      const int through = before + running_sum(numbers(rows));
      const int found = count_ones(lanes_where(through <= number));
      if (found < kWave) {
        const int within_group = number - shuffle(through - numbers(rows), found);
        return place(group + found, shuffle(rows, found), within_group, rank);
      }
      before = shuffle(through, kWave - 1);
    }
  }

 private:
  static constexpr int kPerLane = ceil_div(kBuckets, kWave);
  // Neighbouring numbers go down a band of this many bundles before they go across, so that the
  // tiles in flight share both rows and weights in L2.
  static constexpr int kBand = ceil_div(2048, kRows* kCluster);

  DEVICE int size(int group) const {
    return stage_.start(minimum(group + 1, kBuckets)) - stage_.start(minimum(group, kBuckets));
  }

  DEVICE static int bundles(int rows) { return ceil_div(rows, kRows * kCluster); }

  // How many of a group's numbers are for columns apart. These are whole tiles, so that the blocks
  // take the same steps. The columns that remain are shared.
  DEVICE int numbers_apart(int rows) const {
    return 0 < rows && rows <= kApartRows ? stage_.columns() / (kColumns * kCluster) : 0;
  }

  DEVICE int numbers(int rows) const {
    return bundles(rows) * column_tiles(stage_) - numbers_apart(rows) * (kCluster - 1);
  }

  // A group's rows are shared evenly among its tiles, in units of kRowUnit.
  DEVICE PlacedTile place(int group, int rows, int number, int rank) const {
    if (number < numbers_apart(rows)) {
      return {{group, (number * kCluster + rank) * kColumns, rows}, stage_.start(group), true};
    }
    number += numbers_apart(rows) * (kCluster - 1);
    const int down = bundles(rows);
    const int per_band = kBand * column_tiles(stage_);
    const int band_start = number / per_band * kBand;
    const int height = minimum(kBand, down - band_start);
    const int share = (band_start + number % per_band % height) * kCluster + rank;
    const int units = ceil_div(rows, kRowUnit);
    const int least = units / (down * kCluster);
    const int larger = units % (down * kCluster);
    const int offset = minimum((share * least + minimum(share, larger)) * kRowUnit, rows);
    const int own = minimum((least + (share < larger)) * kRowUnit, rows - offset);
    return {{group, number % per_band / height * kColumns, own}, stage_.start(group) + offset};
  }

  const Stage& stage_;
  int through_lane_;  // Numbers in the groups of this lane and the lower ones.
};

// Under Scan every row has a number for each column tile. It stands for a tile if the row is the
// first of a run of kRows in its group.
DEVICE Tile scan_for_tile(const Stage& stage, int number, int* members) {
  const int lane = lane_index();
  const int leader = u32(number) / column_tiles(stage);
  const int column = u32(number) % column_tiles(stage) * kColumns;
  const int group = stage.group(leader);
  if constexpr (kRows == 1) {
    if (lane == 0) members[0] = leader;
    return {group, column, group < 0 ? -1 : 1};
  }
  int earlier = 0;
  int found = 0;
#pragma unroll 2
  for (int base = 0; base < stage.rows(); base += kWave) {
    const int row = base + lane;
    const bool same = (stage.group(minimum(row, stage.rows() - 1)) == group) & (row < stage.rows());
    earlier += count_ones(lanes_where(same && row < leader));
    const u64 joining = lanes_where(same && row >= leader);
    const int place = found + count_ones(joining & ((1ull << lane) - 1));
    if (same && row >= leader && place < kRows) members[place] = row;
    found += count_ones(joining);
  }
  return {group, column, group < 0 || earlier % kRows != 0 ? -1 : minimum(found, kRows)};
}

// For main loops that give each tile a block: finds a tile, and lists its rows.
DEVICE Tile find_tile(const Stage& stage, int number, int* members) {
  if constexpr (kGrouping == Grouping::Scan) {
    return scan_for_tile(stage, number, members);
  } else {
    const PlacedTile found = TileWalk(stage).find(number, 0);
    for (int i = lane_index(); i < found.tile.rows; i += kWave) {
      members[i] = stage.row_at(found.first + i);
    }
    return found.tile;
  }
}
