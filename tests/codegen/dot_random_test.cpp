// Random kernels with dots, under random schedules of each main loop, must equal the reference.
//
// ISOBIT_RANDOM_KERNELS sets how many each test runs, and ISOBIT_RANDOM_SEED the first one's seed.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "isobit/system.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/thread_pool.h"
#include "tests/common/random_product.h"
#include "tests/common/trial.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing {
namespace {

using Schedules = std::vector<codegen::StageSchedule>;

// Unless that would leave none.
template <typename Test>
void prefer(Schedules& offered, const Test& test) {
  if (std::ranges::any_of(offered, test)) std::erase_if(offered, std::not_fn(test));
}

codegen::Schedule random_schedule(std::mt19937_64& random, const codegen::Problem& problem,
                                  std::span<const int64_t> dyn, std::string_view route) {
  codegen::Schedule schedule;
  for (int stage = 0; stage < std::ssize(problem.plan.stages); ++stage) {
    Schedules offered = codegen::stage_schedules(problem, stage, dyn, 2);
    prefer(offered, [&](const auto& each) { return each.route == route; });
    if (random() % 4 > 0) {
      prefer(offered, [](const auto& each) { return each.get("combine") || each.get("quantize"); });
    }
    schedule.push_back(offered[random() % offered.size()]);
  }
  return schedule;
}

// An emulated device takes every write during a launch for that launch's, so each kernel gets its
// own.
void expect_agreement(const Target& target, std::string_view route, int64_t usual_count,
                      std::optional<DeviceId> real = {}) {
  const int64_t first = integer_variable("ISOBIT_RANDOM_SEED").value_or(target.version * 1000);
  const int64_t count = integer_variable("ISOBIT_RANDOM_KERNELS").value_or(usual_count);
  std::atomic<int> on_route = 0;
  parallel_for(count, [&](int64_t i) {
    const RandomKernel kernel = random_product(first + i);
    SCOPED_TRACE(fmt::format("seed {}: {}\n{}", first + i, kernel.bindings, kernel.text));
    std::mt19937_64 random(first + i);
    TrialOptions options{.index_limit = kRandomGroups,
                         .special_floats = false,
                         .seed = random(),
                         .unit = target.unit};
    for (const char* name : {"x", "w", "id", "by_column", "y"}) {
      if (random() % 8 == 0) options.placings[name] = static_cast<Placing>(random() % kPlacings);
    }
    try {
      const auto emulated = real ? nullptr : emulated_device(target.name, 2, options.seed);
      runtime::Device& device = real ? runtime::open_device(*real) : *emulated;
      const Trial trial(kernel.text, kernel.bindings, options);
      const codegen::Problem problem = trial.problem(device.target());
      const codegen::Schedule schedule = random_schedule(random, problem, trial.dyn(), route);
      EXPECT_TRUE(trial.agrees(device, problem, schedule));
      on_route += std::ranges::count(schedule, route, &codegen::StageSchedule::route) > 0;
    } catch (const Error& error) {
      ADD_FAILURE() << error.what();
    }
  });
  EXPECT_GT(on_route, count / 4);
}

TEST(RandomDots, AgreeInMma) { expect_agreement(find_target("sm_80"), "mma", 10); }
TEST(RandomDots, AgreeInWgmma) { expect_agreement(find_target("sm_90a"), "wgmma", 12); }
TEST(RandomDots, AgreeInMfma) { expect_agreement(find_target("gfx942"), "mfma", 8); }
TEST(RandomDots, AgreeOnTheHost) { expect_agreement(find_target("host"), "map", 10, DeviceId{}); }

TEST(RandomDots, AgreeOnARealGpu) {
  if (best_device().kind == DeviceKind::Cpu) GTEST_SKIP() << "no GPU";
  const Target& target = runtime::open_device(best_device()).target();
  const char* own = target.vendor == Vendor::Amd ? "mfma" : "mma";
  expect_agreement(target, target.unit == MatrixUnit::Hopper ? "wgmma" : own, 100, best_device());
}

}  // namespace
}  // namespace isobit::testing
