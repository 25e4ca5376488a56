// Compiles the dot templates for NVIDIA's GPUs, and reads what the assembler says of them.
#include <gmock/gmock.h>

#include <set>

#include "codegen/nvidia_tools.h"
#include "runtime/pipeline.h"
#include "support/error.h"
#include "tests/common/trial.h"

namespace isobit::testing {
namespace {

using namespace ::testing;

struct Call {
  const char* kernel;
  const char* bindings;
};

// Between them, their default schedules use the sort and each main loop, with one dot and with two.
constexpr Call kCalls[] = {{"moe", "T=1 E=128 S=8 H=2048 I=768 F=bf16"},
                           {"moe", "T=4096 E=8 S=2 H=4096 I=7168 F=bf16"},
                           {"gemm", "M=100 N=1001 K=1001 F=f16"},
                           {"gemm_add", "M=1 N=1024 K=2048 F=bf16"},
                           {"swiglu_mlp", "T=1 H=1024 I=3072 F=f16"}};

// Under the default schedule.
codegen::Executable lower(const Call& call, const Target& target) {
  const language::Definition kernel = parse_kernel(call.kernel);
  const Bindings bindings = language::bind(kernel, {}, parse_bindings(call.bindings));
  const codegen::Problem problem = runtime::specialize(kernel, bindings, target).problem;
  const std::vector<int64_t> dyn = language::dyn_values(problem.plan.program, bindings);
  return codegen::lower(problem, codegen::default_schedule(problem, dyn));
}

class DotCode : public TestWithParam<const char*> {
  void SetUp() override {
    try {
      codegen::nvrtc_version();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, DotCode, Values("sm_80", "sm_90a", "sm_100"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(DotCode, AssemblesWithNoSpillsAndNoLostOverlap) {
  const Target target = find_target(GetParam());
  std::set<std::string> symbols;
  for (const Call& call : kCalls) {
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
