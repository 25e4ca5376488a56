// A comparison as Markdown. All text from the files goes into code spans, where it stays text.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "dashboard/statistics.h"
#include "isobit/dashboard.h"

namespace isobit {
namespace {

std::string code(std::string_view text) {
  if (text.empty()) return "";
  std::string fence = "`";
  while (text.find(fence) != std::string_view::npos) fence += fence;
  std::string inside;
  for (const char c : text) {
    if (c == '|') inside += '\\';  // Even in a code span it would end the table's cell.
    inside += static_cast<unsigned char>(c) < ' ' || c == '\x7f' ? ' ' : c;
  }
  return fmt::format("{0}{1}{2}{1}{0}", fence, fence.size() > 1 ? " " : "", inside);
}

std::string time_text(std::optional<double> microseconds) {
  if (!microseconds) return "";
  if (*microseconds < 0.1) return fmt::format("{:.4g} ns", *microseconds * 1e3);
  if (*microseconds < 1e3) return fmt::format("{:.4g} µs", *microseconds);
  if (*microseconds < 1e6) return fmt::format("{:.4g} ms", *microseconds / 1e3);
  return fmt::format("{:.4g} s", *microseconds / 1e6);
}

std::string change_text(double ratio) { return fmt::format("{:+.1f}%", (ratio - 1) * 100); }

std::string summary(const Comparison& comparison) {
  std::map<Verdict, int> counts;
  double log_ratios = 0;
  int timed = 0;
  for (const Comparison::Row& row : comparison.rows) {
    ++counts[row.verdict];
    log_ratios += std::log(dashboard::ratio_of(row));
    timed += row.old_microseconds && row.new_microseconds ? 1 : 0;
  }
  std::string text;
  for (const auto& [verdict, count] : counts) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, dashboard::name_of(verdict));
  }
  if (timed == 0) return text + ".";
  return fmt::format("{}. Geometric mean of the times: {}.", text,
                     change_text(std::exp(log_ratios / timed)));
}

std::string changes(const Comparison& comparison) {
  std::string rows;
  for (const Comparison::Row& row : comparison.rows) {
    if (row.verdict == Verdict::Unchanged) continue;
    const bool timed = row.old_microseconds && row.new_microseconds;
    rows += fmt::format("| {0}{1}{0} | {2} | {3} | {4} | {5} | {6} | {7} |\n",
                        is_regression(row.verdict) ? "**" : "", dashboard::name_of(row.verdict),
                        code(row.name), time_text(row.old_microseconds),
                        time_text(row.new_microseconds),
                        timed ? change_text(dashboard::ratio_of(row)) : "",
                        timed ? fmt::format("±{:.1f}%", row.margin * 100) : "", code(row.detail));
  }
  if (rows.empty()) return "";
  return "| Verdict | Benchmark | Old | New | Change | Margin | Detail |\n"
         "|---|---|--:|--:|--:|--:|---|\n" +
         rows + "\n";
}

std::string run_row(std::string_view label, const Comparison::Side& run) {
  return fmt::format("| {} | {} | {} | {} | {} | {} |\n", label, code(run.path), code(run.sku),
                     code(run.device), code(run.driver), code(run.commit));
}

}  // namespace

std::string to_markdown(const Comparison& comparison) {
  std::string text = fmt::format("### Benchmarks: {}\n\n{}\n\n",
                                 comparison.regressed() ? "regression found" : "no regression",
                                 summary(comparison));
  for (const std::string& warning : comparison.warnings) {
    text += fmt::format("> **Warning:** {}\n\n", warning);
  }
  return text + changes(comparison) +
         "| Run | File | SKU | Device | Driver | Commit |\n|---|---|---|---|---|---|\n" +
         run_row("Old", comparison.old_run) + run_row("New", comparison.new_run);
}

}  // namespace isobit
