// Compiles the dot templates for NVIDIA's GPUs, and reads what the assembler says of them.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <set>

#include "codegen/toolchains/nvidia_tools.h"
#include "isobit/tuning.h"
#include "runtime/calls/schedule_choice.h"
#include "runtime/loading/pipeline.h"
#include "support/error.h"
#include "tests/common/trial.h"
#include "tuner/cases/subject.h"

namespace isobit::testing {
namespace {

using namespace ::testing;

struct Call {
  const char* kernel;
  const char* bindings;
  const char* schedule = "";  // By default, the default.
};

// Between them, their default schedules use the sort and each main loop, with one dot and with two.
constexpr Call kCalls[] = {{"moe", "T=1 E=128 S=8 H=2048 I=768 F=bf16"},
                           {"moe", "T=4096 E=8 S=2 H=4096 I=7168 F=bf16"},
                           {"gemm", "M=100 N=1001 K=1001 F=f16"},
                           {"gemm_add", "M=1 N=1024 K=2048 F=bf16"},
                           {"swiglu_mlp", "T=1 H=1024 I=3072 F=f16"}};

// Attention's largest tile, and the parts of wgmma's loop that those leave out.
constexpr Call kHopperCalls[] = {
    {"attention", "F=bf16 N=32 KV=8 D=128 PAGE=16 T=999 B=2 P=99 W=99",
     "map | attention waves=8 listed=1 buffers=4 wgmma=1"},
    {"moe_fp8", "T=8 E=8 S=2 H=512 I=256 F=bf16",
     "map | wgmma rows=16 depth=128 quantize=1 scan=1 | map | wgmma "
     "rows=16 depth=128 spool=32 | map"},
    {"gemm", "M=100 N=1001 K=1001 F=e4m3", "wgmma rows=16 depth=128"},
    {"import linear\nkernel k = linear(w = packed, w_codes = e2m1, w_scales = e8m0)",
     "T=999 N=512 K=2880 F=bf16", "wgmma rows=128 slices=2 depth=128 batch=2"}};

codegen::Executable lower(const Call& call, const Target& target) {
  const std::string_view schedule = call.schedule;
  const language::Definition kernel = parse_kernel(call.kernel);
  const Bindings bindings = language::bind(kernel, {}, parse_bindings(call.bindings));
  const codegen::Problem problem = runtime::specialize(kernel, bindings, target).problem;
  const std::vector<int64_t> dyn = language::dyn_values(problem.plan.program, bindings);
  return codegen::lower(problem, schedule.empty() ? codegen::default_schedule(problem, dyn)
                                                  : codegen::parse_schedule(schedule));
}

class NeedsNvrtc : public Test {
  void SetUp() override {
    try {
      codegen::nvrtc_version();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

class DotCode : public NeedsNvrtc, public WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(, DotCode, Values("sm_80", "sm_90a", "sm_100"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(DotCode, AssemblesWithNoSpillsAndNoLostOverlap) {
  const Target target = find_target(GetParam());
  std::set<std::string> symbols;
  std::vector<Call> calls(std::begin(kCalls), std::end(kCalls));
  if (target.unit == MatrixUnit::Hopper) std::ranges::copy(kHopperCalls, std::back_inserter(calls));
  for (const Call& call : calls) {
    for (const codegen::Step& step : lower(call, target).steps) {
      const std::string source = step.unit.listing(codegen::Listing::Source);
      if (source.empty()) continue;
      symbols.insert(step.unit.symbol);
      // Warnings C7508 to C7515 say that wgmmas were serialised, or setmaxnreg ignored.
      EXPECT_THAT(codegen::compile_cuda(source, target, {"--std=c++17", "--fmad=false"}).log,
                  AllOf(HasSubstr(" 0 bytes stack frame, 0 bytes spill"), Not(HasSubstr("C75"))))
          << step.unit.symbol << " of " << call.bindings;
    }
  }
  EXPECT_THAT(symbols, IsSupersetOf({"isobit_sort", "isobit_mma"}));
  EXPECT_EQ(symbols.contains("isobit_wgmma"), target.unit == MatrixUnit::Hopper);
}

using ShippedTable = NeedsNvrtc;

TEST_F(ShippedTable, EntriesOfTheLayerWithOptionsCompile) {
  for (const auto& [model, tokens] : {std::pair{"gpt_oss", "T=64"}, {"llama4_scout", "T=1"}}) {
    const Case item =
        plan_model(fmt::format("tests/tuner/models/{}.json", model), {8, 1, {tokens, "PACK=0"}})
            .workload.at(0);
    ASSERT_EQ(item.kernel.signature().name, "fused_experts");
    const tuner::Subject subject = tuner::subject_of(item, find_target("sm_90a"));
    const auto choice = runtime::choose_schedule(subject.specialization, subject.dyn);
    ASSERT_EQ(choice.origin, "shipped");
    for (const auto& step : codegen::lower(subject.specialization.problem, choice.schedule).steps) {
      EXPECT_THAT(step.unit.compile().bytes, HasSubstr(step.unit.symbol));
    }
  }
}

TEST(DotNotes, SayWhyAProductWasCut) {
  for (const auto& [body, reason] :
       {std::pair{"dot(k: x[t, k], bf16(w[n, k] * 2.0))", "stored first, as it is computed"},
        {"dot(k: x[t, k], w[n, k]) * dot(k: x[t, k], v[n, k])", "only if they share their rows"},
        {"fold(b < 4: dot(k < 64: x[t, 64*b + k], w[n, 64*b + k]))", "a multiple of 128"},
        {"fold(b < 2: dot(k < 128: x[t, 128*b + k], w[n, k + b]))", "B*b + k"},
        {"fold(b < 2: dot(k < 128: x[t, 128*b + k], bf16(-w[n, 128*b + k])))",
         "name it in a `let`"},
        {"max(m < 64: dot(k: x[t, k], w[m, k])) + x[t, n]", "neither adds up runs"}}) {
    const language::Definition kernel = parse_kernel(fmt::format(
        "kernel k(x: bf16[8, 256], w: bf16[64, 256], v: bf16[64, 256]) -> (y: f32[8, 64]) {{\n"
        "  y[t, n] = {}\n}}",
        body));
    const codegen::Problem problem = runtime::specialize(kernel, {}, find_target("sm_90a")).problem;
    EXPECT_THAT(codegen::explain(problem, codegen::default_schedule(problem, {})),
                Contains(Field(&codegen::Note::reason, HasSubstr(reason))))
        << body;
  }
}

TEST(DotDefaults, FlipFp8OnlyForLargeGroups) {
  for (const auto& [tokens, flips] : {std::pair{1024, false}, {4096, true}}) {
    const std::string sizes = fmt::format("T={} E=128 S=8 H=2560 I=768 F=bf16", tokens);
    const auto steps = lower({"moe_fp8", sizes.c_str()}, find_target("sm_90a")).steps;
    const auto is_flipped = [](const codegen::Step& step) {
      return step.unit.identity.find("FlippedAtom") != std::string::npos;
    };
    EXPECT_EQ(std::ranges::count_if(steps, is_flipped), flips ? 2 : 0) << sizes;
  }
}

// Each would be done for every result, where nothing overlaps it.
TEST(DotEpilogue, NeitherTestsForNanNorDividesEachCode) {
  const Call call{"moe_fp8", "T=4096 E=8 S=2 H=512 I=256 F=bf16",
                  "map | wgmma depth=128 flip=1 quantize=1 | map | wgmma depth=128 | map"};
  int quantizers = 0;
  for (const codegen::Step& step : lower(call, find_target("sm_90a")).steps) {
    const std::string& text = step.unit.identity;
    const size_t code = text.find(" code(");
    if (code == std::string::npos) continue;
    ++quantizers;
    EXPECT_THAT(text, ::testing::Not(::testing::HasSubstr("canonical_bits")));
    EXPECT_EQ(text.substr(code, text.find('}', code) - code).find(" / "), std::string::npos);
  }
  EXPECT_EQ(quantizers, 1);
}

constexpr Call kFp8Layer{"moe_fp8", "T=64 E=8 S=2 H=4096 I=7168 F=bf16",
                         "map | wgmma depth=128 | map | wgmma depth=128 | map"};

bool starts_early(const codegen::Step& step) {
  return step.unit.listing(codegen::Listing::Source).find("kEarly = true") != std::string::npos;
}

TEST(DotOverlap, OnlyAMapBetweenProductsReleasesBeforeItWaits) {
  const codegen::Executable executable = lower(kFp8Layer, find_target("sm_90a"));
  std::vector<int> releasing;
  for (const codegen::Step& step : executable.steps) {
    if (!step.unit.listing(codegen::Listing::Source).empty()) continue;
    const std::string ptx = step.unit.listing(codegen::Listing::Ptx);
    const size_t release = ptx.find("griddepcontrol.launch_dependents");
    const size_t wait = ptx.find("\tgriddepcontrol.wait");
    EXPECT_LT(std::max(release, wait), ptx.find("ld.global"));
    EXPECT_EQ(release < wait, step.releases_first);
    if (step.releases_first) releasing.push_back(step.stage);
  }
  EXPECT_THAT(releasing, ElementsAre(2));
  EXPECT_TRUE(starts_early(executable.steps.end()[-2]));
}

TEST(DotOverlap, AProductWaitsIfTheOneBeforeMayNotBeLaunched) {
  for (const bool may_be_empty : {false, true}) {
    const std::string kernel = fmt::format(
        R"(kernel k(a: bf16[{}U, K], v: bf16[K, K], x: bf16[dyn T, K], w: bf16[K, K])
               -> (y: bf16[T, K]) {{
             let first[u, n] = bf16(dot(k: a[u, k], v[n, k]))
             let between[t, n] = bf16(x[t, n] * sum(u: first[u, n]))
             y[t, n] = bf16(dot(k: between[t, k], w[n, k]))
           }})",
        may_be_empty ? "dyn " : "");
    const auto steps = lower({kernel.c_str(), "U=4 T=4 K=128"}, find_target("sm_90a")).steps;
    EXPECT_EQ(starts_early(steps.back()), !may_be_empty);
  }
}

TEST(DotWorkspace, OfMoeIsItsTwoIntermediatesAndAFewWordsASlot) {
  for (const char* target : {"sm_90a", "gfx942"}) {
    for (const int64_t tokens : {1, 512, 16384}) {
      const std::string sizes = "E=128 S=8 H=2048 I=768 F=bf16 T=" + std::to_string(tokens);
      const int64_t intermediates = 2 * (2048 + 768);
      EXPECT_LE(runtime::workspace_bytes(lower({"moe", sizes.c_str()}, find_target(target)),
                                         {&tokens, 1}),
                tokens * 8 * (intermediates + 8))
          << tokens << " tokens on " << target;
    }
  }
}

}  // namespace
}  // namespace isobit::testing
