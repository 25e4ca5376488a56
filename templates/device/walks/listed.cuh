// The walks over groups whose rows stand in one list, group by group: a dense product's only group,
// and the groups that sort.cuh has listed.
#pragma once

#include "walks/walk.cuh"

// The blocks of a cluster take one number together: the same columns, and a share of the rows each.
// But a group of at most Config::kApartRows would leave each too little to do, so there they take
// all the rows, and columns apart.
template <typename Config, typename List>
class ListedWalk {
  using Product = ProductOf<Config>;
  static constexpr int kBuckets = Product::kBuckets;
  static constexpr int kCluster = Config::kCluster;

 public:
  static constexpr int kMembers = 1;

  DEVICE ListedWalk(const Product& product, int* members) : product_(product), members_(members) {
    int sum = 0;
#pragma unroll 8
    for (int i = 0; i < kPerLane; ++i) sum += numbers(size(lane_index() * kPerLane + i));
    through_lane_ = running_sum(sum);
  }

  DEVICE FoundTile find(int number, int rank) const {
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

  // Where the last wave of tiles would leave most blocks idle, several share each one's rows.
  DEVICE FoundTile find_next(int& number, int rank) const {
    if (kMostParts == 1 || step_count<Config>(product_) < kLongWalk) return find(number, rank);
    const u32 count = shuffle(through_lane_, kWave - 1);
    const u32 takers = block_count() / kCluster;
    const u32 last_wave = count % takers;
    const int into = number - (count - last_wave);
    if (into < 0 || last_wave == 0) return find(number, rank);
    const int parts = minimum(int(takers / last_wave), kMostParts);
    FoundTile found = find(number - into + into / parts, rank);
    if (found.tile.rows > 0) narrow(found, into % parts, parts);
    return found;
  }

  DEVICE int row(const FoundTile& found, int place) const {
    return List::row(product_, found.first + place);
  }

  DEVICE void list(const FoundTile& found) const {
    for (int i = lane_index(); i < found.tile.rows; i += kWave) members_[i] = row(found, i);
  }

 private:
  static constexpr int kPerLane = ceil_div(kBuckets, kWave);
  static constexpr int kBundleRows = Config::kRows * kCluster;
  // Neighbouring numbers go down a band of this many bundles before they go across, so that the
  // tiles in flight share both rows and weights in L2.
  static constexpr int kBand = ceil_div(2048, kBundleRows);

  // Shorter tiles, in steps, leave too little of a last wave to gain from.
  static constexpr int kLongWalk = 32;
  // A tile of fewer rows takes about as long, since its weights set the pace.
  static constexpr int kMostParts = maximum(Config::kRows / maximum(48, Config::kRowUnit), 1);

  DEVICE int start(int group) const { return List::start(product_, group); }

  DEVICE int size(int group) const {
    return start(minimum(group + 1, kBuckets)) - start(minimum(group, kBuckets));
  }

  DEVICE static int bundles(int rows) { return ceil_div(rows, kBundleRows); }

  // How many of a group's numbers are for columns apart. These are whole tiles, so that the blocks
  // take the same steps. The columns that remain are shared.
  DEVICE int numbers_apart(int rows) const {
    const bool is_small = 0 < rows && rows <= Config::kApartRows;
    return is_small ? product_.columns() / (Config::kColumns * kCluster) : 0;
  }

  DEVICE int numbers(int rows) const {
    return bundles(rows) * column_tiles<Config>(product_) - numbers_apart(rows) * (kCluster - 1);
  }

  // Keeps one of so many even shares of the rows, in units of Config::kRowUnit.
  DEVICE static void narrow(FoundTile& found, int share, int shares) {
    int& rows = found.tile.rows;
    const int units = ceil_div(rows, Config::kRowUnit);
    const int least = units / shares;
    const int larger = units % shares;
    const int offset = minimum((share * least + minimum(share, larger)) * Config::kRowUnit, rows);
    found.first += offset;
    rows = minimum((least + (share < larger)) * Config::kRowUnit, rows - offset);
  }

  DEVICE FoundTile place(int group, int rows, int number, int rank) const {
    if (number < numbers_apart(rows)) {
      return {{group, (number * kCluster + rank) * Config::kColumns, rows}, start(group), true};
    }
    number += numbers_apart(rows) * (kCluster - 1);
    const int down = bundles(rows);
    const int per_band = kBand * column_tiles<Config>(product_);
    const int band_start = number / per_band * kBand;
    const int height = minimum(kBand, down - band_start);
    FoundTile found{{group, number % per_band / height * Config::kColumns, rows}, start(group)};
    narrow(found, (band_start + number % per_band % height) * kCluster + rank, down * kCluster);
    return found;
  }

  const Product& product_;
  int* members_;
  int through_lane_;  // Numbers in the groups of this lane and the lower ones.
};

template <typename Product>
struct AllRows {
  DEVICE static int start(const Product& product, int group) {
    return group == 0 ? 0 : product.rows();
  }
  DEVICE static int row(const Product&, int position) { return position; }
};

template <typename Product>
struct SortedRows {
  DEVICE static int start(const Product& product, int group) { return product.starts()[group]; }
  DEVICE static int row(const Product& product, int position) { return product.order()[position]; }
};

template <typename Config>
using DenseWalk = ListedWalk<Config, AllRows<ProductOf<Config>>>;
template <typename Config>
using SortedWalk = ListedWalk<Config, SortedRows<ProductOf<Config>>>;
