// Graph capture, streams, threads and forks.
#include <xmmintrin.h>

#include <algorithm>
#include <thread>

#include "cache/table.h"
#include "isobit/system.h"
#include "runtime/calls/schedule_choice.h"
#include "tests/common/forked.h"
#include "tests/runtime/rig.h"

namespace isobit::testing {
namespace {

using Concurrency = OnEachDevice;

Bindings moe_sizes(int64_t tokens, int64_t hidden = 64) {
  return bf16({{"T", tokens}, {"S", 2}, {"E", 4}, {"H", hidden}, {"I", 64}});
}

TEST_P(Concurrency, AShapeFirstSeenInCaptureReplaysWithNewExperts) {
  Rig rig(device(), "moe", moe_sizes(3, 72));
  const runtime::Buffer workspace(device(), 1 << 20);
  const int64_t compiles = counter("compiles");
  const auto graph = device().record([&](runtime::Stream stream) {
    rig.kernel().launch(rig.arguments(), stream, {workspace.data(), workspace.bytes()});
  });
  for (const std::vector<double>& experts :
       {std::vector{0.0, 1.0, 2.0, 3.0, 0.0, 1.0}, std::vector{3.0, 3.0, -1.0, 1.0, 2.0, 0.0}}) {
    rig.set("expert", experts).upload();
    graph->replay();
    EXPECT_EQ(rig.actual(), rig.expected());
  }
  EXPECT_GT(counter("compiles"), compiles);
}

TEST_P(Concurrency, AGraphOutlivesItsKernelItsCacheAndItsSchedule) {
  Rig rig(device(), "silu_and_mul", bf16({{"T", 64}, {"D", 1000}}));
  const auto graph = device().record([&](runtime::Stream stream) {
    Kernel::load("silu_and_mul").launch(rig.arguments(), stream);
  });
  rig.upload();
  graph->replay();
  EXPECT_FALSE(prune_cache(0).empty());

  const auto specialization = runtime::specialize(runtime::definition_of(rig.kernel()),
                                                  bf16({{"D", 1000}}), device().target());
  const std::vector<int64_t> dyn{64};
  cache::TableEntry better = runtime::table_entry(specialization, dyn);
  better.schedule = to_string(codegen::stage_schedules(specialization.problem, 0, dyn).back());
  cache::store_in_user_table({better});
  EXPECT_EQ(rig.kernel().prepare(rig.arguments()).origin, "tuned");

  rig.upload();
  graph->replay();
  EXPECT_EQ(rig.actual(), rig.expected());
}

TEST_P(Concurrency, TwoThreadsRunOneMoeOnTwoStreams) {
  const Kernel moe = Kernel::load("moe");
  Rig first(device(), moe, moe_sizes(33));
  Rig second(device(), moe, moe_sizes(33));
  std::vector<double> experts = second.host().values("expert");
  std::ranges::reverse(experts);
  second.set("expert", experts);
  for (const Kernel& kernel : first.main_loops()) {
    const auto serve = [&](Rig* rig) {
      rig->upload();
      const Workspace workspace = rig->workspace(kernel);
      const runtime::Stream stream = device().create_stream();
      for (int i = 0; i < 50; ++i) kernel.launch(rig->arguments(), stream, workspace);
      device().synchronize(stream);
      device().destroy_stream(stream);
    };
    {
      const std::jthread one(serve, &first);
      const std::jthread other(serve, &second);
    }
    EXPECT_EQ(first.actual(), first.expected());
    EXPECT_EQ(second.actual(), second.expected());
  }
}

ISOBIT_ON_EACH_DEVICE(Concurrency);

using Process = WithCache;

TEST_F(Process, ThreadsThatMeetOnANewShapeCompileItOnce) {
  const Kernel kernel = Kernel::load("silu_and_mul");
  const int64_t compiles = counter("compiles");
  {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        Rig(runtime::open_device({}), kernel, bf16({{"T", 3}, {"D", 333}})).expect_exact();
      });
    }
  }
  EXPECT_EQ(counter("compiles"), compiles + 1);
}

TEST_F(Process, AForkedChildCompilesAndUsesThreadsOfItsOwn) {
  const auto run = [](int64_t width) {
    Rig(runtime::open_device({}), "silu_and_mul", bf16({{"T", 256}, {"D", width}})).expect_exact();
  };
  run(600);
  EXPECT_TRUE(Forked([&] {
                run(600);
                run(601);
              }).passes());
}

TEST_F(Process, AForkDuringAnotherThreadsCompilationLeavesNoLockHeld) {
  Rig rig(runtime::open_device({}), "silu_and_mul", bf16({{"T", 3}, {"D", 602}}));
  const int64_t misses = counter("table_misses");
  const std::jthread compiler([&] { rig.kernel().prepare(rig.arguments()); });
  // That is counted just before the compilation starts.
  while (counter("table_misses") == misses) std::this_thread::yield();
  EXPECT_TRUE(Forked([&] { rig.expect_exact(); }).passes());
}

TEST_F(Process, TheCallersFlushToZeroChangesNoBitAndIsKept) {
  const Kernel twice =
      Kernel::from_source("kernel twice(x: f32[dyn N]) -> (y: f32[N]) { y[n] = f32(x[n] + x[n]) }");
  Rig rig(runtime::open_device({}), twice, {.sizes = {{"N", 1}}});
  rig.set("x", {0x1p-149}).upload();
  constexpr unsigned kFlushAndTreatAsZero = 0x8040;
  const unsigned saved = _mm_getcsr();
  _mm_setcsr(saved | kFlushAndTreatAsZero);
  twice.launch(rig.arguments());
  const unsigned after = _mm_getcsr();
  _mm_setcsr(saved);
  EXPECT_EQ(rig.actual(), Bits{2});
  EXPECT_EQ(after & kFlushAndTreatAsZero, kFlushAndTreatAsZero);
}

}  // namespace
}  // namespace isobit::testing
