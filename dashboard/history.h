// Many runs, regrouped into one series for each benchmark and SKU.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dashboard/run.h"
#include "isobit/dashboard.h"

namespace isobit::dashboard {

// The oldest first. A folder stands for the .json files in it, and a file counts once. Where the
// runs of one SKU name several devices, each device's name is added to its runs' SKU.
std::vector<Run> read_runs(std::span<const std::string> paths);

struct Point {
  size_t run = 0;
  const Result* result = nullptr;
  Verdict verdict = Verdict::Added;  // Against the latest earlier point that has a time.
};

// A recent change for the worse that the latest point still shows.
struct Regression {
  size_t since_run = 0;
  Comparison::Row row;  // From the point before the change to the latest.
};

struct Series {
  std::vector<Point> points;  // Never empty.
  std::optional<Regression> regression;
};

// The series point into the runs. Those with a regression come first, the worst leading.
std::vector<Series> series_of(std::span<const Run> runs, const CompareOptions& options);

}  // namespace isobit::dashboard
