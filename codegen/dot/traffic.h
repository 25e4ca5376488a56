// Estimates of a product's work under uniform routing, from which routes rank their schedules.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "codegen/dot/gemm.h"
#include "codegen/route.h"

namespace isobit::codegen::dot {

// An H100's rates for one processor and one microsecond. Other GPUs have much the same ratios.
inline constexpr double kMemoryBytes = 23'500;
inline constexpr double kCacheBytes = 62'000;
inline constexpr double kMatrixProducts = 3.0e6;
inline constexpr double kLaneOperations = 130'000;  // Of integers and floats, in a mix.
// Microseconds.
inline constexpr double kMemoryLatency = 0.9;
inline constexpr double kLaunchTime = 0.3;

// NVIDIA's driver keeps this much shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

inline constexpr int kRowsOfOneToken = 10;  // At most, in today's models.

// Above this many rows, a scan in every block can't beat one sort.
inline constexpr int kMostScannedRows = 256;

struct Traffic {
  Traffic(const Gemm& gemm, std::span<const int64_t> dyn);

  double rows;
  double columns;
  double depth;
  double dots;
  double element_bytes;
  double weight_bytes;       // Of one weight in memory.
  double weight_operations;  // That compute one, if it isn't just loaded.
  double processors;
  bool is_dense;
  double groups;  // That have a row.
  // Equally likely row counts of such a group.
  std::vector<double> group_sizes;

  // The expected sum over groups of a function of the row count.
  double over_groups(const std::function<double(double)>& of_rows) const;
  double typical_rows() const { return rows / groups; }
  // The time to move each weight, input and output once.
  double memory_time() const;
  // The operations for each weight, with its share of those that begin a step of that depth.
  double operations_at(int step) const { return weight_operations * (1 + 48.0 / step); }
  // The time to bring a group's rows together, by a scan in every block or else by a sort.
  double grouping_time(bool scans) const;
};

// A factor on the time of the memory, for the pieces in which a step of a tile reads its codes.
double short_pieces(const Gemm& gemm, const Traffic& traffic, int depth, int columns);

// A soft maximum, for two resources that overlap well unless they are nearly level.
double overlapped(double a, double b);

// Keeps the `breadth` cheapest schedules of each kind, so that near twins don't crowd out other
// ideas.
class Shortlist {
 public:
  explicit Shortlist(int breadth) : breadth_(breadth) {}

  void offer(std::vector<int> kind, double cost, const std::function<StageSchedule()>& schedule);
  // `count` times the breadth of them, at most.
  std::vector<Candidate> cheapest(size_t count) const;

 private:
  size_t breadth_;
  std::map<std::vector<int>, std::vector<Candidate>> kinds_;  // Each in order of cost.
};

}  // namespace isobit::codegen::dot
