// The search, and sweeps that meet wrong, crashing and hanging candidates.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "runtime/loading/pipeline.h"
#include "support/files.h"
#include "tests/common/failure.h"
#include "tests/common/forked.h"
#include "tests/emulator/emulated_device.h"
#include "tests/tuner/rigged_device.h"
#include "tuner/search/race.h"
#include "tuner/search/space.h"
#include "tuner/sweeps/lookahead.h"
#include "tuner/sweeps/process.h"

namespace isobit::testing {
namespace {

using runtime::Launch;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<Result::Status> statuses(const std::vector<Result>& results) {
  std::vector<Result::Status> all;
  std::ranges::transform(results, std::back_inserter(all), &Result::status);
  return all;
}

class Tuning : public RiggedTest {
 protected:
  Case tokens(int count) const {
    return make_case(silu_, {"F=bf16", "D=1024", "T=" + std::to_string(count)});
  }

  Workload six_shapes() const {
    return {tokens(1), tokens(2), tokens(4), tokens(8), tokens(16), tokens(32)};
  }

  runtime::ScheduleChoice choice_for(const Case& item) const {
    const tuner::Subject subject = tuner::subject_of(item, device_.target());
    return runtime::choose_schedule(subject.specialization, subject.dyn);
  }

  Case item_ = tokens(8);
};

TEST_F(Tuning, StoresTheFastestCandidateWhereCallsFindIt) {
  const std::string fastest = device_.rig(item_, 2, {.microseconds = 50});
  const Result result = perform(Task::Tune, item_);
  EXPECT_EQ(result.schedule, fastest);
  EXPECT_EQ(result.microseconds, 50);
  EXPECT_EQ(result.default_microseconds, 100);
  EXPECT_EQ(codegen::to_string(choice_for(tokens(7)).schedule), fastest);

  const Result again = perform(Task::Tune, item_);
  EXPECT_EQ(again.status, Result::Cached);
  EXPECT_EQ(again.table, result.table);
  EXPECT_EQ(again.bits_compared, result.bits_compared);
  EXPECT_EQ(perform(Task::Tune, item_, {.retune = true}).status, Result::Measured);
}

// A GPU's reductions have more schedules than the host's.
class TuningForAGpu : public RiggedTest {
 protected:
  Result tune(const Case& item) { return gpu_.sweep({item}, {.task = Task::Tune}).at(0); }

  std::unique_ptr<runtime::Device> emulator_ = emulated_device("sm_80");
  RiggedDevice gpu_{*emulator_};
};

TEST_F(TuningForAGpu, CombinesTheBestOfEachStage) {
  const Case item = three_launches();
  gpu_.rig(item, 1, {.microseconds = 70}, 0);
  gpu_.rig(item, 1, {.microseconds = 130}, 1);
  gpu_.rig(item, 1, {.microseconds = 90}, 2);
  EXPECT_EQ(tune(item).microseconds, 70 + 100 + 90);
}

TEST_F(TuningForAGpu, RejectsACandidateThatIsFastestBecauseItSkipsItsLastTile) {
  const Case gemm = make_case(Kernel::load("gemm"), {"F=f32", "M=1", "N=8", "K=128"});
  const auto skip_last_tile = [&](const Launch& launch) {
    const std::span tile(reinterpret_cast<float*>(RiggedDevice::address_of(launch, 0)) + 64, 64);
    std::vector<float> zeros(tile.size());
    std::ranges::swap_ranges(tile, zeros);
    gpu_.run(launch);
    std::ranges::swap_ranges(tile, zeros);
  };
  const std::string cheat = gpu_.rig(gemm, 1, {10, skip_last_tile});
  const Result result = tune(gemm);
  EXPECT_THAT(fault_of(result, cheat), HasSubstr("but the reference has"));
  EXPECT_EQ(result.microseconds, 100);
  EXPECT_THAT(result.table, ::testing::Not(HasSubstr(cheat)));
}

TEST_F(Tuning, ReplacesAWrongDefaultAndStoresNothingIfAllAreWrong) {
  const RiggedDevice::Rig idle{.misbehave = [](const Launch&) {}};
  const std::string wrong = device_.rig(item_, 0, idle);
  const Result result = perform(Task::Tune, item_);
  EXPECT_TRUE(result.has_fault());
  EXPECT_THAT(result.schedule, ::testing::AllOf(::testing::Ne(wrong), ::testing::Ne("")));

  const Case other = tokens(64);
  for (size_t i = 0; i < device_.schedules(other).size(); ++i) device_.rig(other, i, idle);
  EXPECT_EQ(perform(Task::Tune, other).schedule, "");
  EXPECT_EQ(choice_for(other).origin, "default");
}

TEST_F(Tuning, ACandidateThatCrashesFaultsOrHangsCostsOnlyItself) {
  const auto crash = [](const Launch&) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    std::raise(SIGSEGV);
  };
  const auto fault = [](const Launch&) { throw Error(ErrorKind::Environment, "illegal address"); };
  const auto hang = [](const Launch&) { pause(); };
  const std::string fastest = device_.rig(item_, 2, {.microseconds = 50});
  for (const auto& [misbehave, cause] :
       std::vector<std::pair<void (*)(const Launch&), std::string>>{
           {crash, "it crashed"}, {fault, "it faulted: illegal address"}, {hang, "it hung"}}) {
    const std::string bad = device_.rig(item_, 1, {10, misbehave});
    const auto results = device_.sweep(
        {item_, make_case(silu_, {"F=f16", "D=8", "T=1"})},
        {.task = Task::Tune, .each = {.retune = true}, .isolate = true, .timeout_seconds = 2});
    EXPECT_THAT(fault_of(results[0], bad), HasSubstr(cause));
    EXPECT_EQ(results[0].schedule, fastest);
    EXPECT_THAT(statuses(results), ElementsAre(Result::Measured, Result::Measured));
  }
}

TEST_F(Tuning, AKilledSweepResumesWhereItStopped) {
  tuner::ChildProcess sweeper([&](tuner::Channel&) {
    device_.sweep(six_shapes(), {.task = Task::Tune, .on_result = [](size_t index, const Result&) {
                                   if (index == 2) std::raise(SIGKILL);
                                 }});
  });
  EXPECT_EQ(sweeper.channel().receive(), std::nullopt);
  EXPECT_THAT(statuses(device_.sweep(six_shapes(), {.task = Task::Tune, .isolate = true})),
              ElementsAre(Result::Cached, Result::Cached, Result::Cached, Result::Measured,
                          Result::Measured, Result::Measured));
}

TEST_F(Tuning, TheBudgetEndsASweepEvenInTheMiddleOfACase) {
  device_.rig(item_, 0, {.misbehave = [](const Launch&) { pause(); }});
  EXPECT_THAT(statuses(device_.sweep({item_, tokens(1)},
                                     {.task = Task::Tune, .budget_seconds = 0.2, .isolate = true})),
              ElementsAre(Result::Skipped, Result::Skipped));
}

TEST_F(Tuning, EveryDeviceGetsAShareOfTheCases) {
  const SweepOptions options{.task = Task::Tune,
                             .devices = {{DeviceKind::Cuda, 0}, {DeviceKind::Cuda, 1}},
                             .isolate = true};
  const auto results = tuner::sweep(six_shapes(), options, [&](DeviceId id) -> runtime::Device& {
    std::ofstream(folder_.path() / to_string(id)) << getpid();
    return device_;
  });
  EXPECT_THAT(statuses(results), ::testing::Each(Result::Measured));
  EXPECT_NE(read_file(folder_.path() / "cuda:0", 99), read_file(folder_.path() / "cuda:1", 99));
  for (const Case& item : six_shapes()) EXPECT_TRUE(choice_for(item).exact);
}

TEST_F(Tuning, ADeviceUnderAnotherNameFindsTheEntry) {
  perform(Task::Tune, item_);
  RiggedDevice virtualised(runtime::open_device({}), "rigged_VF");
  EXPECT_EQ(virtualised.sweep({item_}, {.task = Task::Tune})[0].status, Result::Cached);
}

TEST_F(Tuning, WinnersAtFewTokensAreNotUsedAtMany) {
  const codegen::Schedule untuned = choice_for(tokens(4096)).schedule;
  for (const int count : {1, 8}) {
    const std::string fastest = device_.rig(tokens(count), 1, {.microseconds = 50});
    EXPECT_EQ(perform(Task::Tune, tokens(count)).microseconds, 50) << fastest;
  }
  EXPECT_EQ(choice_for(tokens(4096)).origin, "default");
  EXPECT_EQ(choice_for(tokens(4096)).schedule, untuned);
}

TEST_F(Tuning, ShardsMergeToOneTableInAnyOrder) {
  std::vector<std::string> shards;
  for (const double time : {60, 40, 80}) {
    device_.rig(item_, 1, {.microseconds = time});
    const auto results = device_.sweep({item_, tokens(static_cast<int>(time))},
                                       {.task = Task::Tune, .each = {.retune = true}});
    write_file(shards.emplace_back(folder_.path() / std::to_string(time)), table_text(results));
  }
  std::ranges::sort(shards);
  std::set<std::string> tables;
  do {
    const std::string out = folder_.path() / "merged";
    std::filesystem::remove(out);
    EXPECT_EQ(merge_tables(shards, out), 3);
    tables.insert(read_file(out, 1 << 20));
  } while (std::ranges::next_permutation(shards).found);
  EXPECT_EQ(tables.size(), 1);

  merge_tables(shards);
  merge_tables({&shards.back(), 1});
  EXPECT_EQ(perform(Task::Tune, item_).microseconds, 40);
}

// An H100 as far as compiling goes. Nothing can run on it.
class PaperGpu : public runtime::Device {
 public:
  PaperGpu() : Device({.target = find_target("sm_90a")}) {}

  codegen::Code assemble(codegen::Code code) override {
    ++compilations;
    compilations.notify_all();
    return code;
  }
  std::unique_ptr<runtime::Function> load(const codegen::Code&, const codegen::Step&) override {
    return std::make_unique<runtime::Function>();
  }
  void launch(const Launch&, runtime::Stream) override { FAIL(); }

  std::atomic<int> compilations = 0;
};

TEST_F(Tuning, WhatIsCompiledAheadIsNotCompiledAgain) {
  const std::vector<Component> present = components();
  if (!std::ranges::find(present, "NVRTC", &Component::name)->found) GTEST_SKIP() << "no NVRTC";
  const Workload workload{item_, make_case(Kernel::load("gemm"), {"F=f16", "M=1", "N=8", "K=64"})};
  const SweepOptions options{.task = Task::Bench};
  PaperGpu gpu;
  {
    const tuner::Lookahead lookahead(gpu, workload, options, 2);
    gpu.compilations.wait(0);
  }
  const tuner::Subject gemm = tuner::subject_of(workload[1], gpu.target());
  const runtime::Pipeline pipeline(gpu, gemm.specialization.problem,
                                   tuner::requested_schedule(gemm, {}));
  EXPECT_EQ(gpu.compilations, 1);
}

class Calls : public RiggedTest {
 protected:
  static TensorView view_of(std::vector<float>& values, std::vector<int64_t> shape) {
    return TensorView::compact(values.data(), DType::F32, shape);
  }

  Kernel add_ = Kernel::from_source(R"(
      kernel add(x: f32[dyn T, D], inout y: f32[T, D]) { y[t, d] = f32(y[t, d] + x[t, d]) })");
  std::vector<float> x_{1, 2, 3, 4};
  std::vector<float> y_{10, 20, -1, 30, 40, -1};
  std::vector<TensorView> arguments_ = [this] {
    std::vector views{view_of(x_, {2, 2}), view_of(y_, {2, 2})};
    views[0].strides = {1, 2};
    views[1].strides = {3, 1};
    return views;
  }();
};

TEST_F(Calls, TuningOnACallersTensorsLeavesThemAloneAndServesThatCall) {
  EXPECT_EQ(add_.prepare(arguments_).origin, "default");
  const Result result = tune(add_, arguments_);
  EXPECT_EQ(result.bits_compared, 4 * 32);
  EXPECT_FALSE(result.has_fault());
  EXPECT_THAT(y_, ElementsAre(10, 20, -1, 30, 40, -1));
  EXPECT_EQ(add_.prepare(arguments_).origin, "tuned");
}

TEST_F(Calls, AForkWaitsForAnotherThreadsTuning) {
  const Kernel subtract = Kernel::from_source(R"(
      kernel subtract(x: f32[dyn T, D], inout y: f32[T, D]) { y[t, d] = y[t, d] - x[t, d] })");
  const int64_t compiles = counter("compiles");
  const std::jthread tuner([&] { tune(subtract, arguments_); });
  while (counter("compiles") == compiles) std::this_thread::yield();
  EXPECT_TRUE(Forked([&] { EXPECT_EQ(subtract.prepare(arguments_).origin, "tuned"); }).passes());
}

TEST_F(Calls, TheReferenceRunsOnACallersStrides) {
  run_reference(add_, arguments_);
  EXPECT_THAT(y_, ElementsAre(11, 23, -1, 32, 44, -1));
  EXPECT_THROW(run_reference(add_, {arguments_.data(), 1}), Error);
}

TEST_F(Calls, ViewsThatALaunchRefusesAreRefusedHereToo) {
  const auto expect_refusal = [&](auto spoil, const char* cause) {
    auto arguments = arguments_;
    spoil(arguments.front());
    EXPECT_THAT([&] { run_reference(add_, arguments); }, fails_with(ErrorKind::Argument, cause));
    EXPECT_THAT([&] { tune(add_, arguments); }, fails_with(ErrorKind::Argument, cause));
  };
  expect_refusal([](TensorView& view) { view.data = nullptr; }, "its data is null");
  expect_refusal([](TensorView& view) { view.rank = 99; }, "99 axes");
  expect_refusal([](TensorView& view) { view.strides[0] = INT64_MAX; }, "more than any memory");
  expect_refusal([](TensorView& view) { view.device.kind = DeviceKind::Hip; }, "one device");
}

// How often, of 200 seeded races, contestant 1 wins.
int upsets(double challenger, double noise) {
  int count = 0;
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> error(1 - noise, 1 + noise);
    const auto measure = [&](size_t i) { return (i == 0 ? 1 : challenger) * error(random); };
    count += static_cast<int>(tuner::race(2, measure, false).winner);
  }
  return count;
}

TEST(Race, TheIncumbentStaysUnlessAGainStandsOutFromTheNoise) {
  EXPECT_EQ(upsets(0.99, 0.03), 0);
  EXPECT_EQ(upsets(0.99, 0.001), 200);
  EXPECT_EQ(upsets(0.85, 0.03), 200);
  EXPECT_GE(upsets(0.95, 0.06), 170);
}

TEST(Race, ASlowContestantIsMeasuredOnceUnlessTheRaceIsExhaustive) {
  for (const bool exhaustive : {false, true}) {
    int slow_measurements = 0;
    const auto measure = [&](size_t i) {
      slow_measurements += i == 1;
      return std::array{10.0, 20.0, 9.0}[i];
    };
    EXPECT_EQ(tuner::race(3, measure, exhaustive).winner, 2);
    EXPECT_EQ(slow_measurements > 1, exhaustive);
  }
}

}  // namespace
}  // namespace isobit::testing
