// Updates in place that read more than the element being written.
#include <gmock/gmock.h>

#include "runtime/loading/pipeline.h"
#include "tests/common/host_tensors.h"
#include "tests/common/trial.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing {
namespace {

using ::testing::ElementsAre;

constexpr std::string_view kResidualNorm = R"(
import rows
kernel k(inout x: bf16[dyn T, H], inout residual: bf16[T, H]) {
  let total[t, h] = bf16(x[t, h] + residual[t, h])
  let scale[t] = inverse_rms(total[t, :], H, 1e-6)
  residual[t, h] = total[t, h]
  x[t, h] = bf16(total[t, h] * scale[t])
})";

// It turns the first half of each head, and copies the old keys to a cache.
constexpr std::string_view kPartialRope = R"(
import rows
kernel k(inout key: f16[dyn T, 3, H], slot: index[T], inout cache: f16[8, 3, H]) {
  key[t, n, d] = f16(key[t, n, d] + rotate_half(key[t, n, :], d, H / 2)) where d < H / 2
  cache[slot[t], n, d] = key[t, n, d]
})";

constexpr std::string_view kAcrossRows = R"(
kernel k(inout x: f32[dyn T, H]) -> (old: f32[T, H]) {
  x[t, h] = x[T - 1 - t, H - 1 - h] where x[t, 0] > 0.0
  old[t, h] = x[t, h]
})";

constexpr std::string_view kProduct = R"(
kernel k(inout x: bf16[dyn T, H], w: bf16[2, H, H]) {
  let part[t, s, n] = bf16(dot(h: x[t, h], w[s, n, h]))
  x[t, n] = bf16(x[t, n] + sum(s: part[t, s, n]))
})";

TEST(Updates, ReadTheValuesFromBeforeTheCall) {
  HostTensors tensors(program_from(R"(
    kernel k(inout a: f32[3], inout b: f32[3]) -> (y: f32[3]) {
      a[i] = b[2 - i] + sum(k: a[k])
      b[i] = a[i] where a[0] < 5.0
      y[i] = a[i] + b[i]
    })"),
                      {});
  tensors.set("a", {1, 2, 3}).set("b", {10, 20, 30}).interpret();
  EXPECT_THAT(tensors.values("a"), ElementsAre(36, 26, 16));
  EXPECT_THAT(tensors.values("b"), ElementsAre(1, 2, 3));
  EXPECT_THAT(tensors.values("y"), ElementsAre(11, 22, 33));
}

// Under the default schedule and, if compact, under each stage's first few and last few.
void expect_exact(runtime::Device& device, std::string_view kernel, Placing placing) {
  constexpr size_t kFew = 2;
  const TrialOptions options{
      .placing = placing, .special_floats = false, .exponent = -2, .unit = device.target().unit};
  const Trial trial(kernel, "T=9 H=136", options);
  const codegen::Problem problem = trial.problem(device.target());
  const codegen::Schedule usual = codegen::default_schedule(problem, trial.dyn());
  EXPECT_TRUE(trial.agrees(device, problem, usual)) << kernel;
  if (placing != Placing::Compact) return;
  for (int stage = 0; stage < std::ssize(usual); ++stage) {
    const auto offered = codegen::stage_schedules(problem, stage, trial.dyn());
    for (size_t i = 0; i < offered.size(); ++i) {
      codegen::Schedule schedule = usual;
      schedule[stage] = offered[i];
      if ((i >= kFew && i + kFew < offered.size()) || !is_legal(problem, schedule)) continue;
      EXPECT_TRUE(trial.agrees(device, problem, schedule)) << kernel;
    }
  }
}

TEST(Updates, AreExactOnTheHostAndOnAnEmulatedGpu) {
  const auto gpu = emulated_device("sm_90a");
  for (const std::string_view kernel : {kResidualNorm, kPartialRope, kAcrossRows}) {
    expect_exact(runtime::open_device({}), kernel, Placing::Reversed);
    expect_exact(*gpu, kernel, Placing::Compact);
  }
  expect_exact(runtime::open_device({}), kProduct, Placing::Compact);
  expect_exact(*gpu, kProduct, Placing::Pitched);
}

TEST(Updates, OfARowAreOneLaunchWithNoWorkspace) {
  const Trial trial(kResidualNorm, "T=16 H=7168");
  const codegen::Problem problem = trial.problem(find_target("sm_90a"));
  const codegen::Executable executable =
      codegen::lower(problem, codegen::default_schedule(problem, trial.dyn()));
  EXPECT_EQ(executable.steps.size(), 1);
  EXPECT_EQ(runtime::workspace_bytes(executable, trial.dyn()), 0);
}

}  // namespace
}  // namespace isobit::testing
