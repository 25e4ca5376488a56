#include "dashboard/run.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ctime>
#include <exception>
#include <unordered_map>
#include <utility>

#include "dashboard/statistics.h"
#include "support/error.h"
#include "support/files.h"
#include "support/formats.h"
#include "support/json.h"
#include "support/text.h"

namespace isobit::dashboard {
namespace {

using nlohmann::json;

constexpr int64_t kMostBytes = int64_t{256} << 20;
constexpr double kLargestNumber = 1e18;

// An object of the file. A field that is null counts as absent.
class Fields {
 public:
  Fields(const json& object, const std::string& path, std::string place)
      : object_(object), path_(path), place_(std::move(place)) {
    if (!object.is_object()) {
      fail(ErrorKind::Argument, "{}: {} is {}, but should be an object", path_, place_,
           json_excerpt(object));
    }
  }

  const json* find(std::string_view key) const {
    const auto field = object_.find(key);
    return field == object_.end() || field->is_null() ? nullptr : &*field;
  }

  // A number serves too: a commit may be all digits.
  std::string text(std::string_view key) const {
    const json* field = find(key);
    if (!field) return "";
    if (field->is_structured()) reject(key, "text");
    return field->is_string() ? field->get<std::string>() : json_text(*field);
  }

  double number(std::string_view key, std::optional<double> otherwise = std::nullopt) const {
    const json* field = find(key);
    if (!field && otherwise) return *otherwise;
    double value = -1;
    // --benchmark_context writes its values as text.
    if (field)
      value = field->is_number() ? field->get<double>() : json_integer(*field).value_or(-1);
    if (value < 0 || value > kLargestNumber) reject(key, "a number from 0 to 1e18");
    return value;
  }

  bool flag(std::string_view key) const {
    const json* field = find(key);
    if (field && !field->is_boolean()) reject(key, "true or false");
    return field && field->get<bool>();
  }

  const json& list(std::string_view key) const {
    static const json empty = json::array();
    const json* field = find(key);
    if (field && !field->is_array()) reject(key, "a list");
    return field ? *field : empty;
  }

  Fields child(std::string_view key) const {
    static const json empty = json::object();
    return nested(find(key) ? *find(key) : empty, key);
  }

  Fields nested(const json& value, std::string_view name) const {
    return {value, path_, fmt::format("\"{}\" of {}", name, place_)};
  }

  auto items() const { return object_.items(); }

  [[noreturn]] void reject(std::string_view key, std::string_view wanted) const {
    fail(ErrorKind::Argument, "{}: \"{}\" of {} is {}, but should be {}", path_, key, place_,
         find(key) ? json_excerpt(*find(key)) : "missing", wanted);
  }

 private:
  const json& object_;
  const std::string& path_;
  std::string place_;
};

// ISO 8601, or the "2020-01-31 12:00:00" of old Google Benchmark. With no zone it is UTC. Its
// other form, "12/01/19", is in the order of a locale that the file doesn't name.
std::optional<int64_t> seconds_of(const std::string& date) {
  std::tm time{};
  const char* rest = strptime(date.c_str(), " %Y-%m-%d", &time);
  if (rest && *rest != '\0') rest = strptime(rest + 1, "%H:%M:%S", &time);
  if (rest && *rest == '.') rest += std::strspn(rest, ".0123456789");
  std::tm zone{};
  if (rest && !trim(rest).empty()) rest = strptime(rest, " %z", &zone);
  const bool has_whole_year = time.tm_year >= 0;
  if (!rest || !trim(rest).empty() || !has_whole_year) return std::nullopt;
  return timegm(&time) - zone.tm_gmtoff;
}

// Google Benchmark names no processor. Its host names and clock rates vary on one kind of machine.
std::string sku_of(const Fields& context) {
  if (context.find("sku")) return context.text("sku");
  if (!context.find("num_cpus")) return "unknown";
  double cache = 0;
  for (const json& level : context.list("caches")) {
    cache = std::max(cache, context.nested(level, "caches").number("size", 0));
  }
  return fmt::format("{} CPUs, {:.4g} MiB cache", context.text("num_cpus"), cache / (1 << 20));
}

double microseconds_of(const Fields& entry) {
  const std::string unit = lowercase(trim(entry.text("time_unit")));
  const double time = entry.number("real_time");
  // Google Benchmark's first version names no unit.
  if (unit == "ns" || (unit.empty() && entry.find("iterations"))) return time / 1e3;
  if (unit == "us" || unit == "µs") return time;
  if (unit == "ms") return time * 1e3;
  if (unit == "s") return time * 1e6;
  entry.reject("time_unit", "ns, us, ms or s");
}

// Collects the entries of one benchmark.
class ResultBuilder {
 public:
  explicit ResultBuilder(std::string name) : result_{.name = std::move(name)} {}

  void add(const Fields& entry) {
    if (entry.flag("error_occurred")) {
      result_.error = entry.find("error_message") ? entry.text("error_message") : "failed";
      failed_ = true;
    } else if (lowercase(trim(entry.text("run_type"))) == "aggregate") {
      add_aggregate(entry);
    } else if (!entry.flag("skipped") && !entry.find("big_o") && !entry.find("rms")) {
      add_repetition(entry);
    }
    is_typed_ = is_typed_ || entry.find("run_type");
  }

  const std::string& name() const { return result_.name; }

  // Before `run_type`, an aggregate was an entry like any other, with a name such as "b_stddev".
  bool may_be_old_aggregate() const { return !is_typed_ && samples_.size() == 1; }

  void take_old_aggregate(std::string_view statistic, ResultBuilder& from) {
    add_statistic(statistic, std::exchange(from.samples_, {}).front(), 1);
  }

  // None for a skipped benchmark, and for a fit of complexity.
  std::optional<Result> finish() && {
    if (failed_) return std::move(result_);
    if (!samples_.empty()) {
      const Timing timing = summarize(std::move(samples_));
      result_.timing = result_.schedule.empty() ? timing : with_launch_drift(timing);
    } else if (median_) {
      result_.timing = summarize(*median_, deviation_.value_or(0), deviation_ ? repetitions_ : 1);
    }
    return result_.timing ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  void add_aggregate(const Fields& entry) {
    const std::string name = lowercase(trim(entry.text("aggregate_name")));
    if (name != "median" && name != "mean" && (name != "stddev" || !entry.find("real_time")))
      return;
    add_statistic(name, microseconds_of(entry), std::llround(entry.number("repetitions", 1)));
  }

  void add_statistic(std::string_view name, double microseconds, int64_t repetitions) {
    if (name == "median" || (name == "mean" && !median_)) median_ = microseconds;
    if (name != "stddev") return;
    deviation_ = microseconds;
    repetitions_ = std::max<int64_t>(repetitions, 1);
  }

  void add_repetition(const Fields& entry) {
    samples_.push_back(microseconds_of(entry));
    const std::string hash = lowercase(trim(entry.text("output_hash")));
    if (result_.output_hash.empty()) result_.output_hash = hash;
    if (!hash.empty() && hash != result_.output_hash) {
      result_.error = "its repetitions gave different bits";
      failed_ = true;
    }
    if (samples_.size() == 1) add_description(entry);
  }

  void add_description(const Fields& entry) {
    result_.schedule = entry.text("schedule");
    result_.floor_microseconds = entry.number("floor_us", 0);
    for (const json& size : entry.list("dyn")) {
      if (!size.is_string()) entry.reject("dyn", "a list of names");
      const auto name = size.get<std::string>();
      result_.dyn_sizes[name] = std::llround(entry.child("bindings").number(name));
    }
    const Fields candidates = entry.child("candidates");
    for (const auto& candidate : candidates.items()) {
      if (candidate.value().is_null()) continue;
      result_.candidates[candidate.key()] = candidates.number(candidate.key());
    }
  }

  Result result_;
  bool failed_ = false;
  bool is_typed_ = false;
  std::vector<double> samples_;
  // These serve a file that has aggregates only.
  std::optional<double> median_;
  std::optional<double> deviation_;
  int64_t repetitions_ = 1;
};

// Sorts the file's entries into benchmarks as they are parsed.
class Entries {
 public:
  explicit Entries(const std::string& path) : path_(path) {}

  // A fault waits until the format is known, since in a newer one the entry may be right.
  void add(const json& value) {
    if (fault_) return;
    try {
      const Fields entry(value, path_, fmt::format("benchmarks[{}]", count_++));
      builder_for(entry).add(entry);
    } catch (const Error&) {
      fault_ = std::current_exception();
    }
  }

  std::vector<Result> finish() && {
    if (fault_) std::rethrow_exception(fault_);
    fold_old_aggregates();
    std::vector<Result> results;
    for (ResultBuilder& builder : builders_) {
      if (auto result = std::move(builder).finish()) results.push_back(std::move(*result));
    }
    return results;
  }

 private:
  ResultBuilder& builder_for(const Fields& entry) {
    const std::string name = entry.text(entry.find("run_name") ? "run_name" : "name");
    if (name.empty()) entry.reject("name", "the benchmark's name");
    return builder_named(name);
  }

  // Every benchmark with repetitions got a deviation, which tells its aggregates from benchmarks
  // that merely have such names.
  void fold_old_aggregates() {
    const auto has = [&](const std::string& name) { return positions_.contains(name); };
    for (size_t i = 0, count = builders_.size(); i < count; ++i) {
      const std::string name = builders_[i].name();
      const size_t cut = name.rfind('_');
      if (cut == std::string::npos || !builders_[i].may_be_old_aggregate()) continue;
      const std::string owner = name.substr(0, cut);
      if (!has(owner + "_stddev") || !(has(owner) || has(owner + "_mean"))) continue;
      ResultBuilder& builder = builder_named(owner);
      builder.take_old_aggregate(name.substr(cut + 1), builders_[i]);
    }
  }

  ResultBuilder& builder_named(const std::string& name) {
    const auto [position, is_new] = positions_.try_emplace(name, builders_.size());
    if (is_new) builders_.emplace_back(name);
    return builders_[position->second];
  }

  const std::string& path_;
  int64_t count_ = 0;
  std::vector<ResultBuilder> builders_;
  std::unordered_map<std::string, size_t> positions_;
  std::exception_ptr fault_;
};

}  // namespace

Run read_run(const std::string& path) {
  Entries entries(path);
  json document;
  try {
    document = parse_json(read_text_file(path, kMostBytes), path, "benchmarks",
                          [&](const json& entry) { entries.add(entry); });
  } catch (const Error&) {
    refuse_another_format(path, kRunFormat);
    throw;
  }
  const Fields file(document, path, "the file");
  const Fields context = file.child("context");
  refuse_if_newer(kRunFormat, static_cast<int64_t>(context.number("isobit_format", 1)), path);
  if (const json* list = file.find("benchmarks"); !list || !list->is_array()) {
    file.reject("benchmarks", "a list, as `isobit bench` or --benchmark_out writes it");
  }
  return {.path = path,
          .sku = sku_of(context),
          .device = context.text("device"),
          .driver = context.text("driver"),
          .commit = context.text("commit"),
          .date = context.text("date"),
          .seconds = seconds_of(context.text("date")),
          .results = std::move(entries).finish()};
}

}  // namespace isobit::dashboard
