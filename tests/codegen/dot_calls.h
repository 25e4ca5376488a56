// Runs a kernel's dots on the emulated GPU, and compares every bit with the reference.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <random>

#include "support/function_ref.h"
#include "tests/common/trial.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing::dots {

struct Call {
  std::string_view kernel;
  std::string bindings;
  // One special float would make a whole row NaN, and hide its other terms.
  TrialOptions options{.special_floats = false, .exponent = -2};
  int processors = 2;

  Call with(Placing placing, std::initializer_list<const char*> names) const {
    Call call = *this;
    for (const char* name : names) call.options.placings[name] = placing;
    return call;
  }
};

// Gives the schedule of the next Dot stage.
using Chooser =
    FunctionRef<codegen::StageSchedule(const std::vector<codegen::StageSchedule>& offered)>;

inline void check(std::string_view target, Call call, Chooser choose) {
  const auto device = emulated_device(target, call.processors, call.options.seed);
  call.options.unit = device->target().unit;
  const Trial trial(call.kernel, call.bindings, call.options);
  const codegen::Problem problem = trial.problem(device->target());
  codegen::Schedule schedule = codegen::default_schedule(problem, trial.dyn());
  for (int stage = 0; stage < std::ssize(schedule); ++stage) {
    if (problem.plan.stages[stage].kind != codegen::Stage::Dot) continue;
    schedule[stage] = choose(codegen::stage_schedules(problem, stage, trial.dyn()));
  }
  SCOPED_TRACE(fmt::format("{} on {}: {}", call.bindings, target, to_string(schedule)));
  EXPECT_NO_THROW(EXPECT_TRUE(trial.agrees(*device, problem, schedule)));
}

// `schedule` lists the Dot stages alone. Its last entry serves any further ones.
inline void check(std::string_view target, const Call& call, std::string_view schedule) {
  const codegen::Schedule stages = codegen::parse_schedule(schedule);
  size_t next = 0;
  check(target, call,
        [&](const auto& /*offered*/) { return stages[std::min(next++, stages.size() - 1)]; });
}

// Places about a quarter of the named tensors at random.
inline void scatter_layouts(Call& call, std::initializer_list<const char*> names,
                            std::mt19937& random) {
  for (const char* name : names) {
    if (random() % 4 == 0) call = call.with(static_cast<Placing>(random() % kPlacings), {name});
  }
}

}  // namespace isobit::testing::dots
