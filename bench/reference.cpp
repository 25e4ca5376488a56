// How fast the interpreter checks shipped kernels. Set ISOBIT_THREADS=1 for the rate of one core.
#include <benchmark/benchmark.h>

#include "templates/templates.h"
#include "tests/common/host_tensors.h"
#include "tests/common/trial.h"

namespace isobit {
namespace {

constexpr int64_t kRows = 64;
constexpr int64_t kWidth = 2048;

void run(benchmark::State& state, std::string_view kernel, std::string_view bindings,
         int64_t items_per_row, MatrixUnit unit) {
  const std::string text(*templates::kernel_source(kernel));
  testing::HostTensors tensors(testing::program_from(text, testing::parse_bindings(bindings)),
                               {kRows});
  while (state.KeepRunning()) tensors.interpret({.unit = unit});
  state.SetItemsProcessed(state.iterations() * kRows * items_per_row);
}

void gemm_products(benchmark::State& state) {
  const auto unit = static_cast<MatrixUnit>(state.range());
  state.SetLabel(std::string(name_of(unit)));
  run(state, "gemm", "F=bf16 N=2048 K=2048", kWidth * kWidth, unit);
}
BENCHMARK(gemm_products)->DenseRange(0, static_cast<int>(MatrixUnit::Cdna3));

void silu_elements(benchmark::State& state) {
  run(state, "silu_and_mul", "F=bf16 D=2048", kWidth, MatrixUnit::Portable);
}
BENCHMARK(silu_elements);

// The rate should not fall as the rows widen.
void gathered_softmax_elements(benchmark::State& state) {
  const language::Program program = testing::program_from(
      R"(kernel k(x: f32[4, W], row: index[dyn M]) -> (y: f32[M, W]) {
           let peak[r] = max(w: x[r, w])
           let total[r] = sum(w: exp(x[r, w] - peak[r]))
           y[m, w] = exp(x[row[m], w] - peak[row[m]]) / total[row[m]]
         })",
      {{{"W", state.range()}}});
  testing::HostTensors tensors(program, {2});
  while (state.KeepRunning()) tensors.interpret();
  state.SetItemsProcessed(state.iterations() * 2 * state.range());
}
BENCHMARK(gathered_softmax_elements)->RangeMultiplier(16)->Range(1 << 12, 1 << 20);

}  // namespace
}  // namespace isobit

BENCHMARK_MAIN();
