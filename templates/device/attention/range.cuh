// Runs of segments, blocks or keys.
#pragma once

#include "scalar.cuh"

constexpr int kBlockKeys = 64;

struct Range {
  static constexpr i64 kMost = 0x7fffffffffffffff;
  static constexpr i64 kLeast = -kMost - 1;

  i64 first;
  i64 last;  // Just past the end.

  DEVICE static Range none() { return {kMost, kLeast}; }
  DEVICE static Range all() { return {kLeast, kMost}; }

  DEVICE bool is_empty() const { return last <= first; }
  DEVICE u64 length() const { return is_empty() ? 0 : u64(last) - u64(first); }
  DEVICE bool has(i64 position) const { return first <= position && position < last; }
  DEVICE Range scaled(i64 factor) const {
    return {i64(u64(first) * factor), i64(u64(last) * factor)};
  }

  DEVICE Range overlap(Range other) const {
    return {maximum(first, other.first), minimum(last, other.last)};
  }

  DEVICE Range hull(Range other) const {
    if (other.is_empty()) return *this;
    return {minimum(first, other.first), maximum(last, other.last)};
  }

  // Of keys: the blocks that it covers whole.
  DEVICE Range whole_blocks() const { return {(first >> 6) + ((first & 63) != 0), last >> 6}; }

  // Of keys: a bit for each of the block's that it has.
  DEVICE u64 in_block(i64 block) const {
    const i64 start = i64(u64(block) * kBlockKeys);
    return below(last, start) & ~below(first, start);
  }

  // That of the lane whose number differs from this one's by the bits of `mask`.
  DEVICE Range of_partner(int mask) const {
    const int lane = lane_index() ^ mask;
    return {shuffle_wide(first, lane), shuffle_wide(last, lane)};
  }

  // The compiler then knows that the wave's lanes agree.
  DEVICE Range of_first_lane() const { return {shuffle_wide(first, 0), shuffle_wide(last, 0)}; }

  // Of each aligned run of so many lanes. An empty range must be none().
  DEVICE Range hull_of_lanes(int lanes) const {
    Range range = *this;
#pragma unroll
    for (int mask = 1; mask < lanes; mask *= 2) {
      const Range other = range.of_partner(mask);
      range = {minimum(range.first, other.first), maximum(range.last, other.last)};
    }
    return range;
  }

  DEVICE Range overlap_of_lanes(int lanes) const {
    Range range = *this;
#pragma unroll
    for (int mask = 1; mask < lanes; mask *= 2) range = range.overlap(range.of_partner(mask));
    return range;
  }

 private:
  DEVICE static u64 below(i64 limit, i64 start) {
    const u64 count = Range{start, limit}.length();
    return count >= kBlockKeys ? ~u64(0) : (u64(1) << count) - 1;
  }
};
