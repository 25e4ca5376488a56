// The regression gate and the HTML report, over the files of `isobit bench` or Google Benchmark.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace isobit {

struct CompareOptions {
  double threshold = 0.03;  // A change of time that is smaller than this share never counts.
};

// The first three are regressions.
enum class Verdict { Failed, BitsChanged, Slower, Faster, Fixed, Added, Removed, Unchanged };

constexpr bool is_regression(Verdict verdict) { return verdict <= Verdict::Slower; }

struct Comparison {
  struct Side {
    std::string path;
    std::string sku;
    std::string driver;
    std::string commit;
    std::string device;  // Its name. One SKU may have several, such as the H100 and the H200.
  };

  struct Row {
    std::string name;
    Verdict verdict = Verdict::Unchanged;
    std::optional<double> old_microseconds;  // Medians.
    std::optional<double> new_microseconds;
    double margin = 0;   // The share by which the time had to change.
    std::string detail;  // The error, the two hashes, or the two schedules.
  };

  Side old_run;
  Side new_run;
  std::vector<Row> rows;              // The worst first.
  std::vector<std::string> warnings;  // Such as that the devices differ.

  bool regressed() const { return !rows.empty() && is_regression(rows.front().verdict); }
};

// Throws ErrorKind::Argument if a file is not a run, or if the two share no benchmark.
Comparison compare_runs(const std::string& old_path, const std::string& new_path,
                        const CompareOptions& options = {});

// For a pull request.
std::string to_markdown(const Comparison& comparison);
std::string to_json(const Comparison& comparison);

// One page that needs no other file and no network. A folder stands for the .json files in it.
std::string report_html(std::span<const std::string> paths, const CompareOptions& options = {});

}  // namespace isobit
