#include "sweeping.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>

#include "interruption.h"
#include "progress_bar.h"
#include "support/error.h"

namespace isobit::cli {
namespace {

std::string grouped(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string time_text(double microseconds) {
  return fmt::format("{:.{}f} us", microseconds, microseconds < 10 ? 2 : microseconds < 1e3);
}

std::string rows_text(const Result& result) {
  if (result.status == Result::Cached) return "(cached)";
  if (result.rows_compared == result.rows) return "all";
  return fmt::format("{} of {}", grouped(result.rows_compared), grouped(result.rows));
}

struct Column {
  std::string_view heading;
  int width;
  std::string (*cell)(const Result&);
};

std::vector<Column> columns_of(Task task) {
  const Column bits{"bits compared", 13,
                    [](auto& result) { return grouped(result.bits_compared); }};
  const Column rows{"in rows", 14, rows_text};
  const Column time{"time", 10, [](auto& result) { return time_text(result.microseconds); }};
  const Column share{"of limit", 8, [](auto& result) {
                       return fmt::format("{:.0f}%",
                                          100 * result.floor_microseconds / result.microseconds);
                     }};
  const Column gain{"gain", 6, [](auto& result) {
                      return fmt::format("{:.2f}x",
                                         result.default_microseconds / result.microseconds);
                    }};
  const Column tried{"schedules", 9,
                     [](auto& result) { return grouped(std::ssize(result.trials)); }};
  const Column differing{"differing bits", 14,
                         [](auto& result) { return grouped(result.bits_differing); }};
  if (task == Task::Check) return {tried, bits, rows, differing};
  if (task == Task::Tune) return {time, share, gain, bits, rows};
  return {time, share, bits, rows};
}

// Its widths are known at the start, so each row is printed as soon as it is measured.
class ResultTable {
 public:
  ResultTable(const Workload& workload, Task task, bool is_verbose)
      : task_(task), columns_(columns_of(task)), is_verbose_(is_verbose) {
    for (const Case& item : workload) name_width_ = std::max(name_width_, name_of(item).size());
  }

  void add(const Result& result) {
    if (!std::exchange(has_heading_, true)) {
      print_line("case", [](const Column& column) { return column.heading; });
    }
    const bool has_figures =
        result.status != Result::Failed && (task_ == Task::Check || !result.schedule.empty());
    print_line(result.name,
               [&](const Column& column) { return has_figures ? column.cell(result) : "-"; });
    if (is_verbose_) print_trials(result);
    std::fflush(stdout);
  }

 private:
  void print_line(std::string_view name, const auto& cell) const {
    fmt::print("{:{}}", name, name_width_);
    for (const Column& column : columns_) fmt::print("  {:>{}}", cell(column), column.width);
    fmt::print("\n");
  }

  static void print_trials(const Result& result) {
    for (const Trial& trial : result.trials) {
      const std::string outcome = !trial.fault.empty()     ? "WRONG"
                                  : trial.microseconds > 0 ? time_text(trial.microseconds)
                                                           : "exact";
      fmt::print("  {} {:>10}  {}\n", trial.schedule == result.schedule ? '*' : ' ', outcome,
                 trial.schedule);
    }
  }

  Task task_;
  std::vector<Column> columns_;
  bool is_verbose_;
  size_t name_width_ = 4;
  bool has_heading_ = false;
};

void complain(const Result& result) {
  if (result.status == Result::Failed) {
    fmt::print(stderr, "isobit: {}: {}\n", result.name, result.error);
  }
  for (const Trial& trial : result.trials) {
    if (trial.fault.empty()) continue;
    fmt::print(stderr, "isobit: compiler fault in {} under '{}': {}\n", result.name, trial.schedule,
               trial.fault);
  }
}

std::string summary_of(std::span<const Result> results, Task task) {
  const auto count = [&](Result::Status status) {
    return std::ranges::count(results, status, &Result::status);
  };
  const auto* const done = task == Task::Check ? "checked" : task == Task::Tune ? "tuned" : "timed";
  std::string text = fmt::format("{} {}", count(Result::Measured), done);
  for (const auto& [number, words] :
       {std::pair(count(Result::Cached), "found in the cache"),
        {std::ranges::count_if(results, &Result::has_fault), "with a compiler fault"},
        {count(Result::Failed), "failed"},
        {count(Result::Skipped), "left for another run by the budget"}}) {
    if (number > 0) text += fmt::format(", {} {}", number, words);
  }
  const auto named = std::ranges::find_if(results, [](auto& one) { return !one.sku.empty(); });
  return named == results.end() ? text : fmt::format("{}, on {}", text, named->sku);
}

// The results so far.
class Ledger {
 public:
  Ledger(const Workload& workload, const Keep& keep) : workload_(workload), keep_(keep) {}

  void add(size_t index, const Result& result) {
    const std::lock_guard lock(mutex_);
    finished_[index] = result;
  }

  void keep_all(std::span<const Result> results) {
    const std::lock_guard lock(mutex_);
    finished_.clear();
    keep_(results);
  }

  void keep_finished() {
    const std::lock_guard lock(mutex_);
    if (finished_.empty()) return;
    std::vector<Result> results;
    for (const Case& item : workload_) {
      results.push_back(
          {.status = Result::Failed, .error = "the run was cut short", .name = name_of(item)});
    }
    for (auto& [index, result] : std::exchange(finished_, {})) results[index] = std::move(result);
    keep_(results);
  }

 private:
  const Workload& workload_;
  const Keep& keep_;
  std::mutex mutex_;
  std::map<size_t, Result> finished_;
};

}  // namespace

std::vector<Result> run_and_show(const Arguments& arguments, const Workload& workload,
                                 SweepOptions options, const Keep& keep) {
  const auto start = std::chrono::steady_clock::now();
  const bool as_json = arguments.has("--json");
  ResultTable table(workload, options.task, arguments.has("--verbose"));
  ProgressBar bar(workload.size());
  options.isolate = !arguments.has("--in-process");
  options.timeout_seconds = arguments.seconds("--timeout");
  options.each.schedule = arguments.text("--schedule");
  if (ProgressBar::is_visible()) {
    options.on_progress = [&](size_t index, std::string_view activity, double fraction) {
      bar.show(fmt::format("{} {:3.0f}%  {}", activity, 100 * fraction, name_of(workload[index])));
    };
  }
  Ledger ledger(workload, keep);
  options.on_result = [&](size_t index, const Result& result) {
    ledger.add(index, result);
    bar.finish_one();
    if (!as_json) table.add(result);
    complain(result);
  };
  const OnInterruption interruption([&] { ledger.keep_finished(); });
  std::vector<Result> results;
  try {
    results = run_sweep(workload, options);
    bar.erase();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (as_json) {
      fmt::print("{}", results_json(results));
    } else {
      fmt::print("{}, in {:.1f} s\n", summary_of(results, options.task), elapsed.count());
    }
  } catch (const std::exception&) {
    ledger.keep_finished();
    throw;
  }
  ledger.keep_all(results);
  return results;
}

ExitStatus status_of(std::span<const Result> results) {
  if (std::ranges::any_of(results, &Result::has_fault)) return kMismatch;
  const auto failed = std::ranges::find(results, Result::Failed, &Result::status);
  return failed == results.end() ? kFine : status_of(failed->error_kind);
}

}  // namespace isobit::cli
