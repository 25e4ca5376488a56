// compare_runs(): matches two runs' benchmarks by name.
#include <algorithm>
#include <map>

#include "dashboard/edits.h"
#include "dashboard/run.h"
#include "dashboard/statistics.h"
#include "isobit/dashboard.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"

namespace isobit {
namespace {

using dashboard::Result;
using dashboard::Run;

Comparison::Side side_of(const Run& run) {
  return {run.path, run.sku, run.driver, run.commit, run.device};
}

bool has_too_few_repetitions(const Run& run) {
  return std::ranges::any_of(run.results, [](const Result& result) {
    return result.timing && result.timing->repetitions < dashboard::kFewestRepetitions;
  });
}

std::vector<std::string> warnings_for(const Run& before, const Run& after, int64_t unhashed) {
  std::vector<std::string> warnings;
  if (before.sku != after.sku) {
    warnings.emplace_back(
        "The runs come from different SKUs, so the hardware may explain any change of time, and "
        "of the bits of a kernel with a dot.");
  } else if (before.device != after.device && !before.device.empty() && !after.device.empty()) {
    warnings.emplace_back(
        "The runs come from different devices, so the hardware may explain any change of time.");
  }
  if (has_too_few_repetitions(before) || has_too_few_repetitions(after)) {
    warnings.push_back(
        fmt::format("Some benchmarks have fewer than {} repetitions, so their noise is a guess.",
                    dashboard::kFewestRepetitions));
  }
  if (unhashed > 0) {
    warnings.push_back(fmt::format(
        "Bits were not compared where only one run has a hash of the output: {} of the benchmarks.",
        unhashed));
  }
  return warnings;
}

}  // namespace

Comparison compare_runs(const std::string& old_path, const std::string& new_path,
                        const CompareOptions& options) {
  const IeeeArithmetic ieee;
  const Run before = dashboard::read_run(old_path);
  const Run after = dashboard::read_run(new_path);
  std::map<std::string_view, const Result*> unmatched;
  for (const Result& result : before.results) unmatched[result.name] = &result;

  std::vector<Comparison::Row> rows;
  int64_t unhashed = 0;
  const auto edits = dashboard::edits_between(before, after);
  for (const Result& result : after.results) {
    const auto edit = edits.find(result.name);
    const auto match = unmatched.extract(edit == edits.end() ? result.name : edit->second);
    const Result& old = match ? *match.mapped() : Result();
    Comparison::Row& row = rows.emplace_back(dashboard::judge(old, result, options));
    if (!match && result.timing) row.verdict = Verdict::Added;
    if (old.timing && result.timing && old.output_hash.empty() != result.output_hash.empty()) {
      ++unhashed;
    }
  }
  if (unmatched.size() == before.results.size()) {
    fail(ErrorKind::Argument, "{} and {} have no benchmark in common; run both on one workload",
         old_path, new_path);
  }
  for (const auto& [name, result] : unmatched) {
    Comparison::Row& row = rows.emplace_back(Comparison::Row{result->name, Verdict::Removed});
    if (result->timing) row.old_microseconds = result->timing->microseconds;
  }
  std::ranges::stable_sort(rows, dashboard::is_worse);
  return {side_of(before), side_of(after), std::move(rows), warnings_for(before, after, unhashed)};
}

}  // namespace isobit
