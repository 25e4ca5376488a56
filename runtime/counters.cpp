#include "runtime/counters.h"

#include <fmt/core.h>

#include <array>
#include <atomic>

#include "isobit/system.h"

namespace isobit {
namespace {

// In the order of runtime::Count.
constexpr auto kCounters = std::to_array<Counter>({
    {"calls", "Kernel calls."},
    {"launches", "Launches on a device. A call makes none, one or several."},
    {"compiles", "Binaries compiled."},
    {"compile_microseconds", "Time spent compiling, summed over threads."},
    {"disk_hits", "Binaries found in the disk cache."},
    {"bundle_hits", "Binaries found in the bundle."},
    {"table_hits", "Buckets of sizes that a tuning table covers."},
    {"table_misses", "Buckets of sizes that no tuning table covers."},
});

struct alignas(64) Shard {
  std::array<std::atomic<int64_t>, kCounters.size()> values{};
};

constinit std::array<Shard, 64> shards;

}  // namespace

void runtime::count(Count counter, int64_t amount) {
  static std::atomic<size_t> threads = 0;
  thread_local Shard& shard = shards[threads++ % shards.size()];
  shard.values[static_cast<int>(counter)].fetch_add(amount, std::memory_order_relaxed);
}

std::vector<Counter> stats() {
  std::vector<Counter> counters(kCounters.begin(), kCounters.end());
  for (const Shard& shard : shards) {
    for (size_t i = 0; i < counters.size(); ++i) counters[i].value += shard.values[i];
  }
  return counters;
}

std::string prometheus_stats() {
  std::string text;
  for (const Counter& counter : stats()) {
    text += fmt::format(
        "# HELP isobit_{0}_total {1}\n# TYPE isobit_{0}_total counter\nisobit_{0}_total {2}\n",
        counter.name, counter.help, counter.value);
  }
  return text;
}

}  // namespace isobit
