// Compiles the dot templates for NVIDIA's GPUs, and reads what the assembler says of them.
#include <gmock/gmock.h>

#include <set>

#include "codegen/nvidia_tools.h"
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
                           {"gemm", "M=100 N=1001 K=1001 F=f16"}};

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
    const language::Definition kernel = parse_kernel(call.kernel);
    const Bindings bindings = language::bind(kernel, {}, parse_bindings(call.bindings));
    const codegen::Problem problem = runtime::specialize(kernel, bindings, target).problem;
    const codegen::Schedule schedule =
        codegen::default_schedule(problem, language::dyn_values(problem.plan.program, bindings));
    for (const codegen::Step& step : codegen::lower(problem, schedule).steps) {
      const std::string source = step.unit.listing(codegen::Listing::Source);
      if (source.empty()) continue;
      symbols.insert(step.unit.symbol);
      // Warnings C7508 to C7515 say that wgmmas were serialised, or setmaxnreg ignored.
      EXPECT_THAT(codegen::compile_cuda(source, target, {"--std=c++17", "--fmad=false"}).log,
                  AllOf(HasSubstr(" 0 bytes stack frame, 0 bytes spill"), Not(HasSubstr("C75"))))
          << step.unit.symbol << " of " << call.bindings << " under " << to_string(schedule);
    }
  }
  EXPECT_THAT(symbols, IsSupersetOf({"isobit_sort", "isobit_mma"}));
  EXPECT_EQ(symbols.contains("isobit_wgmma"), target.unit == MatrixUnit::Hopper);
}

}  // namespace
}  // namespace isobit::testing
