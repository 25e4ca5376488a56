// Kernels whose plain reading takes exponential or quadratic work: long chains of lets that each
// use the last several times, and a `top` of many candidates.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <bit>

#include "support/error.h"
#include "tests/common/host_tensors.h"
#include "tests/common/trial.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing {
namespace {

using fmt::format;
using ::testing::HasSubstr;

// Lets a1 to aN, where `link` says what each is: {0} stands for the one before, and {1} for 2^step.
std::string chain(std::string_view first, std::string_view link, int links, int width) {
  std::string text = format(
      "kernel k(x: f32[dyn T, {0}], row: index[T]) -> (y: f32[T, {0}]) {{\n  let a0[t, i] = {1}\n",
      width, first);
  for (int step = 0; step < links; ++step) {
    text += format("  let a{}[t, i] = {}\n", step + 1,
                   format(fmt::runtime(link), format("a{}", step), int64_t{1} << step));
  }
  return text + format("  y[t, i] = f32(a{}[t, i])\n}}", links);
}

constexpr const char* kButterflies[] = {
    "if i & {1} == 0 then {0}[t, i] + {0}[t, i ^ {1}] else {0}[t, i ^ {1}] - {0}[t, i]",
    "if i % (2*{1}) < {1} then {0}[t, i] + {0}[t, i + {1}] else {0}[t, i - {1}] - {0}[t, i]",
    ("{0}[t, i / (2*{1}) * (2*{1}) + i % {1}] + (if i / {1} % 2 == 0 then 1.0 else -1.0) * "
     "{0}[t, i / (2*{1}) * (2*{1}) + i % {1} + {1}]"),
};

std::string sinkhorn(int steps, bool names_sums) {
  std::string text =
      "kernel k(x: f32[dyn T, 4, 4]) -> (y: f32[T, 4, 4]) {\n let m0[t, i, j] = exp(x[t, i, j])\n";
  for (int half = 0; half < 2 * steps; ++half) {
    const char* kept = half % 2 == 0 ? "i" : "j";
    std::string sum = format("sum(k < 4: m{}[t, {}])", half, half % 2 == 0 ? "i, k" : "k, j");
    if (names_sums) {
      text += format(" let s{}[t, {}] = {}\n", half, kept, sum);
      sum = format("s{}[t, {}]", half, kept);
    }
    text += format(" let m{}[t, i, j] = m{}[t, i, j] / {}\n", half + 1, half, sum);
  }
  return text + format(" y[t, i, j] = m{}[t, i, j]\n}}", 2 * steps);
}

codegen::Plan plan_of(const std::string& kernel) {
  return codegen::make_plan(program_from(kernel), MatrixUnit::Portable);
}

size_t planned_nodes(const std::string& kernel) {
  const codegen::Plan plan = plan_of(kernel);
  size_t nodes = 0;
  for (const auto& store : plan.program.stores) {
    nodes += reachable(plan.program, roots_of(store)).size();
  }
  return nodes;
}

TEST(LongChains, ArePlannedInNodesLinearInTheirText) {
  for (const char* link : kButterflies) {
    EXPECT_LT(planned_nodes(chain("x[t, i]", link, 24, 1 << 24)),
              2.2 * planned_nodes(chain("x[t, i]", link, 12, 1 << 12)))
        << link;
  }
  for (const bool names_sums : {false, true}) {
    EXPECT_LT(planned_nodes(sinkhorn(40, names_sums)),
              2.2 * planned_nodes(sinkhorn(20, names_sums)));
  }
}

TEST(LongChains, AWalshHadamardTransformIsRight) {
  constexpr unsigned kWidth = 2048;
  constexpr unsigned kImpulse = 1234;
  std::vector<double> x(kWidth);
  std::vector<double> wanted(kWidth);
  x[kImpulse] = 1;
  for (unsigned i = 0; i < kWidth; ++i) wanted[i] = std::popcount(i & kImpulse) % 2 == 0 ? 1 : -1;
  for (const char* link : kButterflies) {
    const std::string kernel = chain("x[t, i]", link, 11, kWidth);
    EXPECT_EQ(HostTensors(program_from(kernel), {1}).set("x", x).interpret().values("y"), wanted);
    EXPECT_TRUE(Trial(kernel, "T=2", {.special_floats = false}).agrees(runtime::open_device({})));
  }
  const Trial gathered(chain("x[row[t], i]", kButterflies[0], 8, 256), "T=9",
                       {.special_floats = false});
  EXPECT_TRUE(gathered.agrees(*emulated_device("sm_90a")));
}

TEST(LongChains, ASinkhornOfTwentyStepsBalancesItsMatrix) {
  for (const bool names_sums : {false, true}) {
    const std::string kernel = sinkhorn(20, names_sums);
    const std::vector<double> y = HostTensors(program_from(kernel), {1}).interpret().values("y");
    for (int i = 0; i < 4; ++i) {
      EXPECT_NEAR(y[4 * i] + y[4 * i + 1] + y[4 * i + 2] + y[4 * i + 3], 1, 1e-3);
      EXPECT_NEAR(y[i] + y[4 + i] + y[8 + i] + y[12 + i], 1, 1e-6);
    }
    EXPECT_TRUE(Trial(kernel, "T=3", {.special_floats = false}).agrees(runtime::open_device({})));
  }
}

TEST(LongChains, MayHoldConditions) {
  const std::string kernel = chain("x[t, i] > 0.0", "{0}[t, (i + {1}) % 40] ^ {0}[t, i]", 30, 40);
  EXPECT_TRUE(Trial(kernel, "T=2").agrees(runtime::open_device({})));
}

// As in the rounds of a counter-based generator.
TEST(LongChains, MayBeOfIndicesAlone) {
  const std::string kernel =
      chain("64*t + i", "(({0}[t, i] * 0xd256d193) >> 29 ^ {0}[t, i] + {1}) & 0xffffffff", 30, 64);
  EXPECT_TRUE(Trial(kernel, "T=2").agrees(runtime::open_device({})));
}

TEST(LongChains, AreStillProvedInBounds) {
  const auto check = [](std::string_view first, std::string_view link, int width) {
    return [=] { program_from(chain(first, link, 10, width)); };
  };
  const auto refuses = ::testing::ThrowsMessage<Error>(HasSubstr("may reach its size"));
  EXPECT_THAT(check("x[t, i + 1]", kButterflies[0], 1024), refuses);
  EXPECT_THAT(check("x[t, i]", kButterflies[0], 1000), refuses);
  EXPECT_NO_THROW(check("if i > 0 then x[t, i - 1] else 0.0", kButterflies[0], 1024)());
}

TEST(LongChains, HaveTheirLoadedIndicesChecked) {
  HostTensors tensors(
      program_from(chain("x[row[t], i % 8]", "{0}[t, i] + {0}[t, (i + {1}) % 61]", 40, 61)), {2});
  tensors.set("row", {1, 0}).interpret({.check_indices = true});
  EXPECT_THAT([&] { tensors.set("row", {1, 2}).interpret({.check_indices = true}); },
              ::testing::ThrowsMessage<Error>(HasSubstr("row[1]")));
}

std::string top(std::string_view candidates, std::string_view places, std::string_view value,
                std::string_view type = "bf16") {
  return format(
      "kernel k(x: {}[dyn T, {}], on: u8[V], pick: index[T, {}]) -> (y: i32[T, K]) {{\n"
      "  y[t, j] = i32({})\n}}",
      type, candidates, places, value);
}

// The reference sorts each contest, and shares nothing with the tournament.
TEST(ManyCandidates, GiveThePlacesThatASortDoes) {
  const std::string plain = "top(j, v: x[t, v])";
  const std::string few = "top(j, v where on[v] == 77: x[t, v])";
  const std::pair<std::string, const char*> cases[] = {
      {top("V", "K", plain), "V=150000 K=50"},
      {top("V", "K", few), "V=20011 K=20"},
      {top("V", "K", plain), "V=9000 K=300"},
      {top("V", "K", plain), "V=1100 K=1200"},
      {top("V", "K", plain, "u32"), "V=3000 K=3"},
      {top("V", "K", "top(j - 2, v: x[t, v])", "i8"), "V=1300 K=9"},
      {top("V", "K", "top(pick[t, j], v: x[t, v] / max(u: abs(f32(on[u]))))"), "V=1500 K=9"},
      {top("V", "K", "top(min(pick[t, j], 5), v: x[t, v])"), "V=5000 K=9"},
  };
  for (const auto& [kernel, sizes] : cases) {
    const Trial trial(kernel, format("T=2 {}", sizes));
    EXPECT_GT(trial.problem(find_target("host")).plan.stages.size(), 3) << kernel << sizes;
    EXPECT_TRUE(trial.agrees(runtime::open_device({}))) << kernel << sizes;
  }
}

TEST(ManyCandidates, MayBeAnyDynNumber) {
  for (const char* sizes : {"V=0 K=3", "V=5 K=0", "V=5 K=9", "V=700 K=40", "V=40000 K=7"}) {
    const Trial trial(top("dyn V", "dyn K", "top(j, v: x[t, v])"), format("T=2 {}", sizes));
    EXPECT_TRUE(trial.agrees(runtime::open_device({}), "vector=32")) << sizes;
  }
}

TEST(ManyCandidates, AgreeOnEmulatedGpus) {
  const Trial trial(top("V", "K", "top(j, v: x[t, v])"), "T=2 V=4000 K=33");
  for (const char* target : {"sm_90a", "gfx942"})
    EXPECT_TRUE(trial.agrees(*emulated_device(target)));
}

TEST(ManyCandidates, AgreeWhereOneWaveOfABlockTakesThePasses) {
  const Trial trial("route",
                    "F=f32 B=f32 RENORMALIZE=1 SIGMOID=1 BIASED=1 G=1 TOP_G=1 K=8 E=384 T=3");
  for (const char* knobs : {"threads=512 group=512", "threads=128 group=64"}) {
    const auto device = emulated_device("sm_90a");
    const codegen::Problem problem = trial.problem(device->target());
    codegen::Schedule schedule = codegen::default_schedule(problem, trial.dyn());
    schedule.front() = codegen::parse_schedule(format("map fuse=2 {}", knobs)).front();
    EXPECT_TRUE(trial.agrees(*device, problem, schedule));
  }
}

TEST(ManyCandidates, TakeOnePassAndThenFewComparisons) {
  for (const int places : {8, 32, 33, 50}) {
    const codegen::Plan plan = codegen::make_plan(
        program_from(top("V", "K", "top(j, v: x[t, v])"), {{{"V", 150000}, {"K", places}}}),
        MatrixUnit::Portable);
    const language::Program& program = plan.program;
    double terms = 0;
    for (const language::Store& store : program.stores) {
      for (const language::NodeId id : reachable(program, roots_of(store))) {
        if (!is_reduction(program[id].op)) continue;
        std::vector<language::VarId> loops = program.free_variables(id);
        loops.push_back(static_cast<int>(program[id].value));
        double count = 1;
        for (const language::VarId loop : loops) {
          count *= program.evaluate(*program.variables[loop].extent, std::vector<int64_t>{1});
        }
        terms += count;
      }
    }
    EXPECT_LT(terms, 150000 + 3 * (16 * places + 256) * (16 * places + 256)) << places;
  }
}

}  // namespace
}  // namespace isobit::testing
