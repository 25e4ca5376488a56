// Writes results in Google Benchmark's JSON format, with isobit's own fields beside the usual ones.

#include <unistd.h>

#include <array>
#include <cmath>
#include <ctime>
#include <numeric>

#include "support/formats.h"
#include "support/json.h"
#include "support/median.h"
#include "support/thread_pool.h"
#include "tuner/cases/subject.h"
#include "tuner/sweeps/results.h"

namespace isobit {
namespace {

using nlohmann::json;

json context_of(const DeviceDescription& device, std::string_view commit) {
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  std::array<char, 32> date{};
  std::strftime(date.data(), date.size(), "%FT%T+00:00", gmtime_r(&now, &utc));
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return {{"date", date.data()},
          {"host_name", host.data()},
          {"num_cpus", thread_count()},
          {"isobit_format", kRunFormat.version},
          {"isobit_version", version()},
          {"sku", device.sku},
          {"device", device.name},
          {"driver", device.driver},
          {"commit", commit}};
}

json with_time(json run, double microseconds) {
  run["real_time"] = microseconds;
  run["cpu_time"] = microseconds;
  return run;
}

std::string error_of(const Result& result) {
  if (result.status == Result::Skipped) return "the budget ran out";
  return result.has_fault() ? result.trials[0].fault : result.error;
}

void add_aggregates(json run, const Result& result, json& runs) {
  const std::vector<double>& times = result.repetitions;
  const double count = static_cast<double>(times.size());
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / count;
  double squares = 0;
  for (const double time : times) squares += (time - mean) * (time - mean);
  run.update({{"run_type", "aggregate"}, {"aggregate_unit", "time"}, {"iterations", times.size()}});
  for (const auto& [name, value] : {std::pair("mean", mean),
                                    {"median", median(times)},
                                    {"stddev", std::sqrt(squares / (count - 1))}}) {
    run.update({{"name", result.name + "_" + name}, {"aggregate_name", name}});
    runs.push_back(with_time(run, value));
  }
}

void add_runs(const Case& item, const Result& result, size_t family, json& runs) {
  const json common{{"name", result.name},
                    {"run_name", result.name},
                    {"family_index", family},
                    {"per_family_instance_index", 0},
                    {"run_type", "iteration"},
                    {"repetitions", result.repetitions.size()},
                    {"threads", 1},
                    {"time_unit", "us"}};
  json run = common;
  if (result.repetitions.empty()) {
    run.update({{"error_occurred", true}, {"error_message", error_of(result)}, {"iterations", 0}});
    runs.push_back(with_time(run, 0));
    return;
  }
  run.update({{"iterations", result.calls_per_repetition},
              {"kernel", item.kernel.signature().name},
              {"bindings", tuner::encode(tuner::bindings_of(item))},
              {"dyn", item.kernel.signature().dyn_sizes},
              {"schedule", result.schedule},
              {"floor_us", result.floor_microseconds},
              {"output_hash", result.output_hash},
              {"bits_compared", result.bits_compared}});
  for (const Trial& trial : result.trials) run["candidates"][trial.schedule] = trial.microseconds;
  for (size_t i = 0; i < result.repetitions.size(); ++i) {
    run["repetition_index"] = i;
    runs.push_back(with_time(run, result.repetitions[i]));
    run.erase("candidates");
  }
  if (result.repetitions.size() > 1) add_aggregates(common, result, runs);
}

}  // namespace

std::string benchmark_json(const Workload& workload, std::span<const Result> results,
                           const DeviceDescription& device, std::string_view commit) {
  json runs = json::array();
  for (size_t i = 0; i < results.size(); ++i) add_runs(workload.at(i), results[i], i, runs);
  return json_text({{"context", context_of(device, commit)}, {"benchmarks", std::move(runs)}}, 1) +
         "\n";
}

}  // namespace isobit
