// Which Map stages can share a launch, and that the shipped kernels' do by default.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include "runtime/loading/pipeline.h"
#include "support/text.h"
#include "tests/common/trial.h"

namespace isobit::testing {
namespace {

struct Case {
  codegen::Problem problem;
  std::vector<int64_t> dyn;

  Case(std::string_view kernel, std::string_view bindings, std::string_view target = "sm_90a") {
    const language::Definition definition = parse_kernel(kernel);
    const Bindings bound = language::bind(definition, {}, parse_bindings(bindings));
    problem = runtime::specialize(definition, bound, find_target(target)).problem;
    dyn = language::dyn_values(problem.plan.program, bound);
  }

  // The first stage has `knobs`, if there are any.
  codegen::Schedule schedule(std::string_view knobs = {}) const {
    codegen::Schedule chosen = codegen::default_schedule(problem, dyn);
    if (!knobs.empty()) chosen.front() = codegen::parse_schedule(knobs).front();
    return chosen;
  }

  bool allows(std::string_view knobs) const { return is_legal(problem, schedule(knobs)); }
  codegen::Executable lower(std::string_view knobs = {}) const {
    return codegen::lower(problem, schedule(knobs));
  }
};

// `total` is stored, as a Fold reads it.
std::string two_stages(std::string_view row, std::string_view parts = "P") {
  return fmt::format(R"(kernel k(x: f32[dyn T, {1}, 40]) -> (y: f32[T]) {{
                          let total[t, p] = sum(h: x[t, p, h])
                          y[t] = fold(p < P: total[{0}, p])
                        }})",
                     row, parts);
}

TEST(MapFusion, ALocalTemporaryTakesNoWorkspace) {
  const Case item(two_stages("t"), "T=64 P=8");
  EXPECT_EQ(item.lower("map").steps.size(), 2);
  EXPECT_EQ(runtime::workspace_bytes(item.lower("map"), item.dyn), 64 * 8 * 4);
  EXPECT_EQ(item.lower("map fuse=1").steps.size(), 1);
  EXPECT_EQ(runtime::workspace_bytes(item.lower("map fuse=1"), item.dyn), 0);
  EXPECT_FALSE(item.allows("map fuse=2"));
}

TEST(MapFusion, ASliceReadsOnlyItselfAndHasAStaticSize) {
  EXPECT_FALSE(Case(two_stages("T - 1 - t"), "T=64 P=8").allows("map fuse=1"));
  EXPECT_FALSE(Case(two_stages("t", "dyn P"), "T=64 P=8").allows("map fuse=1"));
}

TEST(MapFusion, ABlocksSlicesMustFitItsMemory) {
  const Case item(two_stages("t"), "T=64 P=8192");
  EXPECT_TRUE(item.allows("map fuse=1 threads=128 group=128"));
  EXPECT_FALSE(item.allows("map fuse=1 threads=128 group=64"));
  EXPECT_FALSE(Case(two_stages("t"), "T=64 P=8193").allows("map fuse=1 threads=128 group=128"));
}

TEST(MapFusion, AMatrixUnitsStageIsNotAbsorbed) {
  const Case item(R"(kernel k(x: bf16[dyn T, H], w: bf16[N, H]) -> (y: f32[T, N]) {
                       y[t, n] = dot(h: bf16(silu(x[t, h])), w[n, h])
                     })",
                  "T=4 H=64 N=32");
  EXPECT_TRUE(item.allows("map"));
  EXPECT_FALSE(item.allows("map fuse=1"));
}

TEST(MapFusion, RouteIsOneLaunch) {
  for (const char* routing :
       {"E=8 K=2 SIGMOID=0 BIASED=0 G=1 TOP_G=1", "E=512 K=10 SIGMOID=0 BIASED=0 G=1 TOP_G=1",
        "E=256 K=8 SIGMOID=1 BIASED=1 G=8 TOP_G=4"}) {
    for (const int tokens : {1, 256, 16384}) {
      const std::string bindings =
          fmt::format("F=bf16 B=f32 RENORMALIZE=1 T={} {}", tokens, routing);
      for (const char* target : {"sm_90a", "gfx942"}) {
        EXPECT_EQ(Case("route", bindings, target).lower().steps.size(), 1)
            << bindings << " on " << target;
      }
    }
  }
}

// With a barrier in each pass, 384 biased experts took up to three times as long on an H100.
TEST(MapFusion, OneWaveMakesAllThePassesOverStoredScores) {
  const auto barriers = [](int experts, int tokens) {
    const Case item("route", fmt::format("F=f32 B=f32 RENORMALIZE=1 SIGMOID=1 BIASED=1 G=1 TOP_G=1 "
                                         "K=8 E={} T={}",
                                         experts, tokens));
    const std::string code = item.lower().steps.at(0).unit.listing(codegen::Listing::Mlir);
    return std::ranges::count_if(split(code, '\n'), [](std::string_view line) {
      return line.find("nvvm.barrier") != std::string_view::npos;
    });
  };
  for (const int tokens : {1, 256, 1024}) {
    EXPECT_EQ(barriers(384, tokens), 2) << tokens;
    EXPECT_EQ(barriers(896, tokens), 2) << tokens;
  }
}

// Its text is arranged so that the stages over a block of slots all come before those over a head.
TEST(MapFusion, AttentionIsTwoLaunches) {
  for (const char* shape : {"N=16 KV=8 L=256", "N=16 KV=8 L=4096", "N=32 KV=8 L=1000"}) {
    const Case item("decode_attention", fmt::format("F=bf16 M=f32 T=1 D=128 {}", shape));
    EXPECT_EQ(item.lower().steps.size(), 2) << shape;
  }
}

}  // namespace
}  // namespace isobit::testing
