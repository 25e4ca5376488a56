// One Google Benchmark JSON file, with each benchmark's repetitions summed up.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isobit::dashboard {

struct Timing {
  double microseconds = 0;  // The median.
  double noise = 0;         // How far off the median may be, as a share of it.
  int64_t repetitions = 0;
};

// With fewer repetitions than this, the noise is a guess.
inline constexpr int kFewestRepetitions = 3;

// What `isobit bench` adds is empty in other files.
struct Result {
  std::string name;
  std::optional<Timing> timing;  // None if it failed.
  std::string error;
  std::string output_hash;
  std::string schedule;
  double floor_microseconds = 0;
  std::map<std::string, int64_t> dyn_sizes;
  std::map<std::string, double> candidates;  // The tuner's time for each schedule.
};

struct Run {
  std::string path;
  std::string sku;
  std::string device;
  std::string driver;
  std::string commit;
  std::string date;
  std::optional<int64_t> seconds;  // The date, since the epoch, if it can be read.
  std::vector<Result> results;     // In the file's order.
};

// Throws ErrorKind::Argument, naming the file, the entry and the field.
Run read_run(const std::string& path);

}  // namespace isobit::dashboard
