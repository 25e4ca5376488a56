#include "dashboard/history.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <utility>

#include "dashboard/edits.h"
#include "dashboard/statistics.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"
#include "support/thread_pool.h"

namespace isobit::dashboard {
namespace {

namespace fs = std::filesystem;

// A week of nightly runs. After that a slowdown is taken to be accepted.
constexpr size_t kRecentPoints = 7;

std::vector<std::string> files_of(const std::string& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};
  std::vector<std::string> files;
  for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    const fs::path& file = entry->path();
    const bool hidden = file.filename().string().starts_with('.');
    if (!hidden && lowercase(file.extension().string()) == ".json") files.push_back(file);
  }
  if (error) fail(ErrorKind::Argument, "can't list {}: {}", path, error.message());
  if (files.empty()) fail(ErrorKind::Argument, "{} holds no .json file", path);
  std::ranges::sort(files);
  return files;
}

// What the point at `position` is judged against: the latest earlier result with a time.
const Result& baseline_for(const std::vector<Point>& points, size_t position) {
  static const Result none;
  while (position-- > 0) {
    if (points[position].result->timing) return *points[position].result;
  }
  return none;
}

// Whether a later change went back to the result from before the point at `position`.
bool was_undone(const std::vector<Point>& points, size_t position, const CompareOptions& options) {
  const Result& before = baseline_for(points, position);
  return std::ranges::any_of(std::span(points).subspan(position + 1), [&](const Point& later) {
    return later.verdict != Verdict::Unchanged &&
           !is_regression(judge(before, *later.result, options).verdict);
  });
}

std::optional<Regression> find_regression(const std::vector<Point>& points,
                                          const CompareOptions& options) {
  std::optional<Regression> worst;
  const Result& latest = *points.back().result;
  // A failure is dated from the start of its streak, however long that is.
  for (size_t i = points.size(); i > 0 && points[i - 1].verdict == Verdict::Failed; --i) {
    worst = {points[i - 1].run, judge(baseline_for(points, i - 1), latest, options)};
  }
  if (worst) return worst;
  for (size_t i = points.size() - std::min(points.size(), kRecentPoints); i < points.size(); ++i) {
    if (!is_regression(points[i].verdict) || was_undone(points, i, options)) continue;
    Comparison::Row row = judge(baseline_for(points, i), latest, options);
    // Slowdowns add up, so the first is named. Today's bits came with their last change.
    if (row.verdict == points[i].verdict && (!worst || row.verdict == Verdict::BitsChanged)) {
      worst = {points[i].run, std::move(row)};
    }
  }
  return worst;
}

using SkuAndName = std::pair<std::string_view, std::string_view>;

std::map<SkuAndName, size_t> last_runs(std::span<const Run> runs) {
  std::map<SkuAndName, size_t> last;
  for (size_t run = 0; run < runs.size(); ++run) {
    for (const Result& result : runs[run].results) last[{runs[run].sku, result.name}] = run;
  }
  return last;
}

// An H100 and an H200 have one SKU, but a change from one to the other is no regression.
void tell_devices_apart(std::span<Run> runs) {
  std::map<std::string, std::set<std::string>> devices;
  for (const Run& run : runs) {
    if (!run.device.empty()) devices[run.sku].insert(run.device);
  }
  for (Run& run : runs) {
    if (!run.device.empty() && devices[run.sku].size() > 1) run.sku += " (" + run.device + ")";
  }
}

void order_by_date(std::span<Run> runs) {
  const auto undated = std::ranges::find_if(runs, [](const Run& run) { return !run.seconds; });
  if (undated == runs.end()) {
    std::ranges::stable_sort(runs, {}, &Run::seconds);
  } else if (!undated->date.empty() && runs.size() > 1) {
    log(LogLevel::Warn, "the date of {} is not like 2026-01-31T12:00:00, so runs stay as given",
        undated->path);
  }
}

}  // namespace

std::vector<Run> read_runs(std::span<const std::string> paths) {
  std::vector<std::string> files;
  std::set<fs::path> seen;
  for (const std::string& path : paths) {
    for (std::string& file : files_of(path)) {
      std::error_code unresolved;
      const fs::path real = fs::canonical(file, unresolved);
      if (unresolved || seen.insert(real).second) files.push_back(std::move(file));
    }
  }
  if (files.empty()) fail(ErrorKind::Argument, "a report needs at least one run");
  std::vector<Run> runs(files.size());
  parallel_for(std::ssize(files), [&](int64_t i) { runs[i] = read_run(files[i]); });
  order_by_date(runs);
  tell_devices_apart(runs);
  return runs;
}

std::vector<Series> series_of(std::span<const Run> runs, const CompareOptions& options) {
  std::vector<Series> all;
  std::map<SkuAndName, size_t> positions;
  const std::map<SkuAndName, size_t> last_run = last_runs(runs);
  std::map<std::string_view, const Run*> latest_of_sku;
  for (size_t run = 0; run < runs.size(); ++run) {
    const std::string& sku = runs[run].sku;
    if (const Run* before = std::exchange(latest_of_sku[sku], &runs[run])) {
      for (const auto& [name, old_name] : edits_between(*before, runs[run])) {
        // A name that comes back may be another workload's, and keeps its series.
        if (last_run.at({sku, old_name}) > run) continue;
        positions.try_emplace({sku, name}, positions.at({sku, old_name}));
      }
    }
    for (const Result& result : runs[run].results) {
      const auto [position, is_new] = positions.try_emplace({sku, result.name}, all.size());
      if (is_new) all.emplace_back();
      std::vector<Point>& points = all[position->second].points;
      const Verdict verdict = judge(baseline_for(points, points.size()), result, options).verdict;
      points.push_back({run, &result, is_new && result.timing ? Verdict::Added : verdict});
    }
  }
  for (Series& series : all) series.regression = find_regression(series.points, options);
  std::ranges::stable_sort(all, [](const Series& a, const Series& b) {
    return a.regression && (!b.regression || is_worse(a.regression->row, b.regression->row));
  });
  return all;
}

}  // namespace isobit::dashboard
