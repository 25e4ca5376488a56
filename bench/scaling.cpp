// How time and memory grow with the size of a source, a table, a workload and a bundle. Each runs
// at a usual size and at 10 and 100 times that, in a forked child of its own.
//
//   build/bench/scaling_bench [Google Benchmark's flags]
//
// The times are the child's CPU time, so a busy machine hardly changes them.
#include <benchmark/benchmark.h>
#include <fmt/core.h>
#include <malloc.h>
#include <sys/mman.h>

#include <array>
#include <ctime>
#include <fstream>

#include "cache/bundle.h"
#include "isobit/tuning.h"
#include "support/files.h"
#include "tests/common/forked.h"
#include "tests/common/scratch.h"

namespace isobit {
namespace {

// It writes its input of that size into the current folder, and returns the work to measure.
using Work = std::function<void()>;
using Scenario = Work (*)(int64_t size);

// `pattern` for each number from 1 to `count`, which is {0}. The one before it is {1}.
std::string repeated(int64_t count, std::string_view pattern) {
  std::string text;
  for (int64_t i = 1; i <= count; ++i) text += fmt::format(fmt::runtime(pattern), i, i - 1);
  return text;
}

Work compiling(const std::string& text, std::string_view name = {}) {
  return [=] { Kernel::from_source(text, name).compile({}, "sm_90a", Emit::Ptx); };
}

Work source_kernels(int64_t count) {
  return compiling(repeated(count,
                            "kernel k{0}(x: bf16[dyn T, 512]) -> (y: bf16[T, 256]) {{\n"
                            "  y[t, d] = bf16(silu(x[t, d]) * x[t, 256 + d] + {0})\n}}\n"),
                   "k1");
}

Work source_lets(int64_t count) {
  return compiling(
      fmt::format("kernel k(x: f32[dyn T, 256]) -> (y: f32[T, 256]) {{\n let a0[t, d] = x[t, d]\n{}"
                  " y[t, d] = a{}[t, d]\n}}",
                  repeated(count, " let a{0}[t, d] = fma(a{1}[t, d], x[t, d], {0})\n"), count));
}

// Each let uses the one before at two indices, as in a Walsh-Hadamard transform.
Work source_butterflies(int64_t count) {
  return compiling(fmt::format(
      "kernel k(x: f32[dyn T, 1024]) -> (y: f32[T, 1024]) {{\n let a0[t, d] = x[t, d]\n{}"
      " y[t, d] = a{}[t, d]\n}}",
      repeated(count, " let a{0}[t, d] = a{1}[t, d] - a{1}[t, d ^ (1 << {0} % 10)]\n"), count));
}

Work source_outputs(int64_t count) {
  return compiling(fmt::format(
      "kernel k(x: f32[dyn T, 256]) -> (y0: f32[T, 256]{}) {{\n{}"
      " y0[t, d] = x[t, d]\n}}",
      repeated(count, ", y{0}: f32[T, 256]"), repeated(count, " y{0}[t, d] = x[t, d] * {0}\n")));
}

cache::TableEntry entry_at(int64_t index) {
  cache::TableEntry entry{
      .key = {"sm_90a-132", fmt::format("{:016x}", index / 15), true, {int64_t{1} << index % 15}},
      .kernel = "moe",
      .bindings = "E=128 F=bf16 H=2048 I=768 S=8 T=64",
      .schedule = "wgmma cluster=2 rows=160 | wgmma rows=160 slices=2 | map threads=256",
      .microseconds = 385.25};
  for (int i = 0; i < 16; ++i) entry.candidates[fmt::format("{} unroll={}", entry.schedule, i)] = i;
  return entry;
}

cache::Table table_of(int64_t entries) {
  cache::Table table;
  for (int64_t i = 0; i < entries; ++i) table.set(entry_at(i));
  return table;
}

// Reads a table, merges it into the cache's, and looks up each entry.
Work table_merge(int64_t entries) {
  write_file("table.jsonl", table_of(entries).text());
  return [=] {
    merge_tables(std::array{std::string("table.jsonl")});
    for (int64_t i = 0; i < entries; ++i) {
      benchmark::DoNotOptimize(cache::user_entries(entry_at(i).key).neighbours(entry_at(i).key));
    }
  };
}

// What a sweep does between its cases.
Work table_store(int64_t entries) {
  return [=] {
    for (int64_t i = 0; i < entries; ++i) {
      benchmark::DoNotOptimize(cache::user_entries(entry_at(i).key).find(entry_at(i).key));
      cache::store_in_user_table({entry_at(i)});
    }
  };
}

Work workload_read(int64_t cases) {
  write_file("cases.jsonl",
             "{\"version\":1}\n" +
                 repeated(cases, R"({{"kernel": "moe", "set": )"
                                 R"({{"F": "bf16", "E": 8, "S": 2, "H": 64, "T": 4, "I": {0}}}}})"
                                 "\n"));
  return [] { workload_json(read_workload("cases.jsonl", DeviceKind::Cpu)); };
}

Work workload_check(int64_t cases) {
  write_file("cases.jsonl",
             "{\"version\":1}\n" + repeated(cases, R"({{"kernel": "silu_and_mul", )"
                                                   R"("set": {{"F": "bf16", "T": 4, "D": {0}1}}}})"
                                                   "\n"));
  return [] { run_sweep(read_workload("cases.jsonl", DeviceKind::Cpu), {.devices = {{}}}); };
}

Work bundle_read(int64_t binaries) {
  cache::Bundle bundle{"build", table_of(binaries)};
  for (int64_t i = 0; i < binaries; ++i) {
    bundle.binaries[std::to_string(i)] = {"moe sm_90a", "cubin", std::string(20'000, 'x')};
  }
  write_file("bundle", bundle.bytes());
  return [] { cache::Bundle::read("bundle"); };
}

double status_mib(std::string_view field) {
  const std::string status = read_file("/proc/self/status", 1 << 20);
  return std::stod(status.substr(status.find(field) + field.size())) / 1024;
}

struct Cost {
  double seconds;
  double mib;
};

Cost cost_of(Scenario scenario, int64_t size) {
  const testing::ScratchFolder folder;
  std::filesystem::current_path(folder.path());
  const testing::ScopedVariable cache("ISOBIT_CACHE_DIR", "cache");
  const Work work = scenario(size);
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;  // The peak starts again.
  const double before = status_mib("VmHWM:") - status_mib("RssFile:");
  const std::clock_t start = std::clock();
  work();
  return {static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC,
          status_mib("VmHWM:") - status_mib("RssFile:") - before};
}

// `time_growth` and `memory_growth` are over the row above.
void measure(benchmark::State& state, Scenario scenario, int64_t usual) {
  static Cost& cost = *static_cast<Cost*>(
      mmap(nullptr, sizeof(Cost), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  const Cost smaller = cost;
  for ([[maybe_unused]] const auto turn : state) {
    if (!testing::Forked([&] { cost = cost_of(scenario, state.range(0)); }).passes()) {
      return state.SkipWithError("the child failed");
    }
    state.SetIterationTime(cost.seconds);
  }
  state.counters["peak_mib"] = cost.mib;
  if (state.range(0) == usual) return;
  state.counters["time_growth"] = cost.seconds / smaller.seconds;
  state.counters["memory_growth"] = cost.mib / smaller.mib;
}

void add(const char* name, Scenario scenario, int64_t usual) {
  auto* added = benchmark::RegisterBenchmark(name, measure, scenario, usual);
  added->Arg(usual)->Arg(10 * usual)->Arg(100 * usual);
  added->UseManualTime()->Iterations(1)->Unit(benchmark::kMillisecond);
}

}  // namespace
}  // namespace isobit

int main(int argc, char** argv) {
  using namespace isobit;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  add("source_kernels", source_kernels, 20);
  add("source_lets", source_lets, 3);
  add("source_butterflies", source_butterflies, 1);
  add("source_outputs", source_outputs, 2);
  add("table_merge", table_merge, 200);
  add("table_store", table_store, 30);
  add("workload_read", workload_read, 30);
  add("workload_check", workload_check, 3);
  add("bundle_read", bundle_read, 100);
  benchmark::RunSpecifiedBenchmarks();
}
