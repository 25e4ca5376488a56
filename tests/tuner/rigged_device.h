// A device rigged so that a test decides how long each schedule takes and what it gets wrong.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/calls/schedule_choice.h"
#include "tests/common/scratch.h"
#include "tuner/cases/subject.h"
#include "tuner/sweeps/sweep.h"

namespace isobit::testing {

inline Case make_case(const Kernel& kernel, const std::vector<std::string>& settings) {
  return {kernel, expand_settings(kernel.signature(), settings).at(0)};
}

// Each stage reads all of the one before, so they can't share a launch.
inline Case three_launches() {
  const Kernel kernel = Kernel::from_source(R"(kernel k(x: f32[dyn T, dyn H]) -> (y: f32[H]) {
    let column[h] = fold(t: x[t, h])
    let row[t] = fold(h: x[t, h], column[h])
    y[h] = fold(t: x[t, h], row[t])
  })");
  return make_case(kernel, {"T=16", "H=16"});
}

class RiggedDevice : public runtime::Device {
 public:
  struct Rig {
    double microseconds = 100;
    // Runs in place of the launch, which it may make with run().
    std::function<void(const runtime::Launch&)> misbehave;
  };

  explicit RiggedDevice(Device& real = runtime::open_device({}), const std::string& name = "rigged")
      : Device(renamed(real.info(), name)), real_(real) {}

  // The candidates of one stage, each in the default schedule, where no earlier stage fuses.
  std::vector<codegen::Schedule> schedules(const Case& item, int stage = 0) const {
    const tuner::Subject subject = tuner::subject_of(item, target());
    const codegen::Problem& problem = subject.specialization.problem;
    const std::vector<int64_t> bucket = runtime::bucket_of(subject.dyn);
    codegen::Schedule others = codegen::default_schedule(problem, bucket);
    for (int earlier = 0; earlier < stage; ++earlier) others[earlier].knobs.erase("fuse");
    std::vector<codegen::Schedule> all;
    for (const auto& candidate : codegen::stage_schedules(problem, stage, bucket)) {
      all.emplace_back(others)[stage] = candidate;
    }
    return all;
  }

  // Rigs that candidate of the stage, and returns its whole schedule.
  std::string rig(const Case& item, size_t candidate, const Rig& rig, int stage = 0) {
    const codegen::Schedule schedule = schedules(item, stage).at(candidate);
    const tuner::Subject subject = tuner::subject_of(item, target());
    for (const auto& step : codegen::lower(subject.specialization.problem, schedule).steps) {
      if (step.stage == stage) rigs_[code_of(step)] = rig;
    }
    return codegen::to_string(schedule);
  }

  void run(const runtime::Launch& launch) { real_.launch(launch, nullptr); }

  static uint8_t* address_of(const runtime::Launch& launch, int tensor) {
    const auto& arguments = launch.step.arguments;
    const auto found =
        std::ranges::find(arguments, codegen::Argument{codegen::Argument::Pointer, tensor});
    return reinterpret_cast<uint8_t*>(launch.arguments[found - arguments.begin()]);
  }

  std::vector<Result> sweep(const Workload& workload, SweepOptions options) {
    if (options.devices.empty()) options.devices = {DeviceId{}};
    return tuner::sweep(workload, options, [this](DeviceId) -> Device& { return *this; });
  }

  std::unique_ptr<runtime::Function> load(const codegen::Code& code,
                                          const codegen::Step& step) override {
    return real_.load(code, step);
  }

  void launch(const runtime::Launch& launch, runtime::Stream stream) override {
    const Rig& rig = rigs_[code_of(launch.step)];
    if (stream != nullptr) {
      static_cast<Graph*>(stream)->microseconds += rig.microseconds;
    } else if (rig.misbehave) {
      rig.misbehave(launch);
    } else {
      run(launch);
    }
  }

  std::unique_ptr<runtime::Recording> record(
      std::function<void(runtime::Stream)> enqueue) override {
    auto graph = std::make_unique<Graph>();
    enqueue(graph.get());
    return graph;
  }

 private:
  struct Graph : runtime::Recording {
    double microseconds = 0;
    double replay() override { return microseconds; }
  };

  // Without its symbol, which counts the launches before it.
  static std::string code_of(const codegen::Step& step) {
    std::string identity = step.unit.identity;
    if (identity.starts_with(step.unit.symbol)) identity.erase(0, step.unit.symbol.size());
    return identity;
  }

  static runtime::DeviceInfo renamed(runtime::DeviceInfo info, const std::string& name) {
    info.name = name;
    return info;
  }

  Device& real_;
  std::map<std::string, Rig> rigs_;
};

// An empty cache and a rigged device for each test.
class RiggedTest : public ::testing::Test {
 protected:
  Result perform(Task task, const Case& item, const TaskOptions& options = {}) {
    return device_.sweep({item}, {.task = task, .each = options}).at(0);
  }

  ScratchFolder folder_;
  ScopedVariable cache_{"ISOBIT_CACHE_DIR", folder_.path() / "cache"};
  RiggedDevice device_;
  Kernel silu_ = Kernel::load("silu_and_mul");
};

inline std::string fault_of(const Result& result, const std::string& schedule) {
  const auto found = std::ranges::find(result.trials, schedule, &Trial::schedule);
  return found == result.trials.end() ? "(not tried)" : found->fault;
}

}  // namespace isobit::testing
