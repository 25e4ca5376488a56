// The JSON of a comparison, and the report: a fixed page with the runs' data as JSON inside it.
#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>

#include "dashboard/history.h"
#include "dashboard/statistics.h"
#include "isobit/dashboard.h"
#include "support/ieee_arithmetic.h"
#include "support/json.h"

namespace isobit {

namespace embedded {
const std::map<std::string_view, std::string_view>& chart_library();
const std::map<std::string_view, std::string_view>& report_page();
}  // namespace embedded

namespace {

using dashboard::Result;
using dashboard::Run;
using dashboard::Series;
using nlohmann::json;

json number_or_null(std::optional<double> value) { return value ? json(*value) : json(); }

json describe(const Comparison::Side& run) {
  return {{"path", run.path},
          {"sku", run.sku},
          {"device", run.device},
          {"driver", run.driver},
          {"commit", run.commit}};
}

json describe(const Comparison::Row& row) {
  return {{"name", row.name},
          {"verdict", dashboard::name_of(row.verdict)},
          {"old_us", number_or_null(row.old_microseconds)},
          {"new_us", number_or_null(row.new_microseconds)},
          {"margin", row.margin},
          {"detail", row.detail}};
}

// The page gets a file's name, but not the folders of the machine that made it.
json describe(const Run& run) {
  return {{"file", run.path.substr(run.path.rfind('/') + 1)},
          {"sku", run.sku},
          {"device", run.device},
          {"driver", run.driver},
          {"commit", run.commit},
          {"seconds", number_or_null(run.seconds)}};
}

// Five digits or so, which keep a year's points short.
double brief(double value) {
  const double scale = std::pow(10, std::clamp(4 - std::floor(std::log10(value)), 0.0, 12.0));
  return std::round(value * scale) / scale;
}

// [run, microseconds, noise], and then the verdict if there is one to tell.
json describe(const dashboard::Point& point) {
  json values = json::array({point.run, nullptr, nullptr});
  if (const auto& timing = point.result->timing) {
    values[1] = brief(timing->microseconds);
    values[2] = brief(timing->noise);
  }
  if (point.verdict <= Verdict::Faster) values.push_back(dashboard::name_of(point.verdict));
  return values;
}

json describe(const Series& series) {
  const Result& latest = *series.points.back().result;
  json value{{"name", latest.name},        {"schedule", latest.schedule},
             {"hash", latest.output_hash}, {"floor", latest.floor_microseconds},
             {"dyn", latest.dyn_sizes},    {"candidates", latest.candidates}};
  for (const dashboard::Point& point : series.points) value["points"].push_back(describe(point));
  if (series.regression) {
    value["regression"] = describe(series.regression->row);
    value["regression"]["since"] = series.regression->since_run;
  }
  return value;
}

template <typename T>
json describe(const std::vector<T>& values) {
  json list = json::array();
  for (const T& value : values) list.push_back(describe(value));
  return list;
}

// With no "<" left, no string can end the script element that holds it.
std::string script_safe(const json& data) {
  std::string text;
  for (const char c : json_text(data)) {
    text += c == '<' ? "\\u003c" : std::string_view(&c, 1);
  }
  return text;
}

// Replaces each {{name}} of the page. What is put in is not searched.
std::string fill(std::string_view page, const std::map<std::string_view, std::string_view>& parts) {
  std::string text;
  for (size_t open = 0; (open = page.find("{{")) != std::string_view::npos;) {
    const size_t close = page.find("}}", open);
    text.append(page.substr(0, open)).append(parts.at(page.substr(open + 2, close - open - 2)));
    page.remove_prefix(close + 2);
  }
  return text.append(page);
}

}  // namespace

std::string to_json(const Comparison& comparison) {
  return json_text({{"version", 1},
                    {"regressed", comparison.regressed()},
                    {"old", describe(comparison.old_run)},
                    {"new", describe(comparison.new_run)},
                    {"warnings", comparison.warnings},
                    {"benchmarks", describe(comparison.rows)}},
                   2) +
         "\n";
}

std::string report_html(std::span<const std::string> paths, const CompareOptions& options) {
  const IeeeArithmetic ieee;
  const std::vector<Run> runs = dashboard::read_runs(paths);
  const std::string data =
      script_safe({{"runs", describe(runs)}, {"series", describe(series_of(runs, options))}});
  std::map<std::string_view, std::string_view> parts = embedded::report_page();
  parts["chart library"] = embedded::chart_library().begin()->second;
  parts["data"] = data;
  return fill(parts.at("page/report.html"), parts);
}

}  // namespace isobit
