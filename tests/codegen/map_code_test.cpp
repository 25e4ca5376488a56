// What the MLIR route's code for real GPUs looks like, and how the route treats its callers.
#include <gmock/gmock.h>

#include <csignal>
#include <set>

#include "codegen/map/backend.h"
#include "codegen/map/builder.h"
#include "codegen/map/packed_integers.h"
#include "codegen/toolchains/host_module.h"
#include "codegen/toolchains/nvidia_search.h"
#include "isobit/selftest.h"
#include "runtime/loading/pipeline.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"
#include "support/thread_pool.h"
#include "tests/common/forked.h"
#include "tests/common/process.h"
#include "tests/common/random_kernel.h"
#include "tests/common/scratch.h"
#include "tests/common/trial.h"

namespace isobit::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

struct Call {
  std::string_view kernel;
  std::string_view bindings;
};

constexpr Call kSilu{"silu_and_mul", "F=bf16 T=1024 D=9216"};
constexpr Call kGather{"gather", "F=bf16 M=8192 P=32768 K=7168"};
constexpr Call kGateAdd{"fused_gate_sigmoid_mul_add", "F=bf16 T=256 H=3584"};
constexpr Call kPad{"pad3", "F=bf16 E=128 R=2048 C=768 R2=2048 C2=896"};
constexpr Call kMoe{"moe", "F=bf16 T=512 H=2048 E=128 I=768 S=8"};

constexpr Call kShipped[] = {
    kSilu,
    kGather,
    kGateAdd,
    kPad,
    kMoe,
    {"fused_gate_sigmoid_mul_add", "F=f16 T=1 H=5120"},
    {"gelu_and_mul", "F=f16 T=128 D=4096"},
    {"gelu_tanh_and_mul", "F=f32 T=1 D=4096"},
    {"swigluoai_and_mul", "F=bf16 T=8192 D=2880"},
    {"sigmoid_mul", "F=bf16 T=256 H=28 D=128"},
    {"gather_spec_extras", "F=bf16 M=200 P=257 K=16 H=4097"},
    {"pad", "F=u8 R=100 C=1001 R2=128 C2=1024"},
    {"scatter", "F=bf16 M=8192 P=32768 K=1024"},
};

struct Case {
  codegen::Problem problem;
  std::vector<int64_t> dyn;

  Case(const Call& call, std::string_view target)
      : Case(parse_kernel(call.kernel), parse_bindings(call.bindings), target) {}

  Case(const language::Definition& kernel, const Bindings& bindings, std::string_view target) {
    const Bindings bound = language::bind(kernel, {}, bindings);
    problem = runtime::specialize(kernel, bound, find_target(target)).problem;
    dyn = language::dyn_values(problem.plan.program, bound);
  }

  // The last stage is under `schedule`, if there is one.
  codegen::Executable lower(std::string_view schedule = {}) const {
    codegen::Schedule chosen = codegen::default_schedule(problem, dyn);
    if (!schedule.empty()) chosen.back() = codegen::parse_schedule(schedule).front();
    return codegen::lower(problem, chosen);
  }

  std::string code(std::string_view schedule = {}) const {
    return lower(schedule).steps.back().unit.compile().bytes;
  }
};

std::vector<std::string_view> lines_with(std::string_view text, std::string_view part) {
  std::vector<std::string_view> lines = split(text, '\n');
  std::erase_if(lines, [&](std::string_view line) { return line.find(part) == line.npos; });
  return lines;
}

// What a program prints when it is given a file with these bytes.
std::string inspect(std::vector<std::string> command, std::string_view bytes) {
  const ScratchFolder folder;
  command.push_back(folder.path() / "code");
  write_file(command.back(), bytes);
  const ProcessResult result = run_process(command);
  EXPECT_EQ(result.status, 0) << result.output;
  return result.output;
}

constexpr const char* kNoSpills = " 0 bytes stack frame, 0 bytes spill stores";

std::string run_ptxas(std::string_view ptx, std::string_view target) {
  return inspect({codegen::program_candidates("ptxas").front(), "--verbose", "--gpu-name",
                  std::string(target), "--output-file", "/dev/null"},
                 ptx);
}

TEST(MapCode, ShippedKernelsAssembleWithNoSpills) {
  if (codegen::program_candidates("ptxas").empty()) GTEST_SKIP() << "no ptxas";
  for (const char* target : {"sm_80", "sm_90a", "sm_100"}) {
    parallel_for(std::ssize(kShipped), [&](int64_t i) {
      EXPECT_THAT(run_ptxas(Case(kShipped[i], target).code(), target), HasSubstr(kNoSpills))
          << kShipped[i].kernel << " for " << target;
    });
  }
}

TEST(MapCode, EveryLaunchOfTheSelftestAssemblesWithNoSpills) {
  if (codegen::program_candidates("ptxas").empty()) GTEST_SKIP() << "no ptxas";
  const Workload cases = selftest_workload();
  parallel_for(std::ssize(cases), [&](int64_t i) {
    const Bindings& bindings = cases[i].bindings;
    if (bindings.dtypes.contains("F") && bindings.dtypes.at("F") != DType::BF16) return;
    for (const char* target : {"sm_80", "sm_90a", "sm_100"}) {
      const Case item(runtime::definition_of(cases[i].kernel), bindings, target);
      for (const codegen::Step& step : item.lower().steps) {
        if (item.problem.plan.stages[step.stage].kind != codegen::Stage::Map) continue;
        EXPECT_THAT(run_ptxas(step.unit.compile().bytes, target), HasSubstr(kNoSpills))
            << step.unit.symbol << " for " << target;
      }
    }
  });
}

TEST(MapCode, RandomKernelsAssembleForNvidia) {
  if (codegen::program_candidates("ptxas").empty()) GTEST_SKIP() << "no ptxas";
  parallel_for(integer_variable("ISOBIT_RANDOM_KERNELS").value_or(8), [](int64_t seed) {
    const RandomKernel kernel = (seed % 4 == 3 ? random_staged_kernel : random_kernel)(seed);
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const Call call{kernel.text, kernel.bindings};
    EXPECT_THAT(run_ptxas(Case(call, "sm_90a").code(), "sm_90a"), HasSubstr("Used"));
  });
}

void expect_every_launch_links(const Call& call, std::string_view target) {
  for (const codegen::Step& step : Case(call, target).lower().steps) {
    try {
      EXPECT_THAT(step.unit.compile().bytes, ::testing::StartsWith("\177ELF"));
    } catch (const Error& error) {
      ADD_FAILURE() << error.what() << " for " << target << " in\n" << call.kernel;
    }
  }
}

constexpr std::array kAmdTargets{"gfx90a", "gfx942", "gfx950"};

TEST(MapCode, RandomKernelsLinkForAmd) {
  parallel_for(integer_variable("ISOBIT_RANDOM_KERNELS").value_or(24), [](int64_t seed) {
    const RandomKernel kernel = (seed % 4 == 3 ? random_staged_kernel : random_kernel)(seed);
    SCOPED_TRACE(fmt::format("seed {}", seed));
    expect_every_launch_links({kernel.text, kernel.bindings}, kAmdTargets[seed % 3]);
  });
}

// A value that all the lanes of a wave share may be kept in a scalar register.
TEST(MapCode, AValueThatAWaveSharesIsNarrowedOnAmd) {
  for (const char* type : {"f16", "bf16", "e4m3fnuz"}) {
    const std::string kernel = fmt::format(
        "kernel k(x: f16[dyn T, 64], s: f32[]) -> (y: f16[T, 64], z: {0}[]) {{"
        "  y[t, i] = f16(x[t, i] * {0}(s * 2.0))  z = {0}(f32(T) / s) }}",
        type);
    for (const char* target : kAmdTargets) expect_every_launch_links({kernel, "T=4"}, target);
  }
}

TEST(MapCode, ShippedKernelsLinkForAmdWithNoScratch) {
  for (const char* target : {"gfx90a", "gfx942", "gfx950"}) {
    parallel_for(std::ssize(kShipped), [&](int64_t i) {
      SCOPED_TRACE(fmt::format("{} for {}", kShipped[i].kernel, target));
      const codegen::Step step = Case(kShipped[i], target).lower().steps.back();
      const std::string notes =
          inspect({"llvm-readelf-22", "--file-header", "--notes"}, step.unit.compile().bytes);
      const auto value_of = [&](std::string_view key) {
        return split(lines_with(notes, key).at(0), ':').back();
      };
      EXPECT_EQ(value_of("ABI Version"), "3");  // Code object version 5.
      EXPECT_EQ(value_of(".symbol"), step.unit.symbol + ".kd");
      EXPECT_EQ(value_of(".private_segment_fixed_size"), "0");
      EXPECT_EQ(value_of(".vgpr_spill_count"), "0");
      EXPECT_EQ(value_of(".kernarg_segment_size"), std::to_string(8 * step.arguments.size()));
      EXPECT_EQ(value_of(".max_flat_workgroup_size"), std::to_string(step.threads));
    });
  }
}

TEST(MapCode, AlignedTensorsMoveSixteenBytesAtATime) {
  for (const Call& call : {kSilu, kGather, kGateAdd, kPad, kMoe}) {
    SCOPED_TRACE(call.kernel);
    const std::string ptx = Case(call, "sm_90a").code();
    EXPECT_THAT(ptx, HasSubstr("ld.global.v4.b32"));
    EXPECT_THAT(lines_with(ptx, "st.global"), ::testing::Each(HasSubstr(".v4.b32")));
    EXPECT_THAT(ptx, Not(HasSubstr("global.b16")));

    const std::string amd = inspect({"llvm-objdump-22", "-d"}, Case(call, "gfx942").code("map"));
    EXPECT_THAT(amd, HasSubstr("global_load_dwordx4"));
    EXPECT_THAT(lines_with(amd, "global_store"), ::testing::Each(HasSubstr("dwordx4")));
    EXPECT_THAT(amd, Not(HasSubstr("global_load_ushort")));
  }
}

TEST(MapCode, LargeOddRowsDoToo) {
  const std::string ptx = Case({"gather", "F=bf16 M=16384 P=32768 K=4097"}, "sm_90a").code();
  EXPECT_THAT(ptx, HasSubstr("ld.global.v4.b32"));
  EXPECT_THAT(ptx, HasSubstr("st.global.v4.b32"));
}

TEST(MapCode, AllLoadsAreIssuedBeforeTheFirstSum) {
  for (const Call& call : {kGateAdd, kMoe}) {
    const std::string ptx = Case(call, "sm_90a").code("map threads=512 group=512");
    EXPECT_LT(ptx.rfind("ld.global"), ptx.find("add.rn.f32")) << call.kernel;
  }
}

TEST(MapCode, NothingTouchesMemoryBeforeThePreviousLaunchEnds) {
  for (const Call& call : kShipped) {
    const std::string ptx = Case(call, "sm_90a").code();
    SCOPED_TRACE(call.kernel);
    EXPECT_LT(ptx.find("\tgriddepcontrol.wait"), ptx.find("griddepcontrol.launch_dependents"));
    EXPECT_LT(ptx.find("griddepcontrol.launch_dependents"), ptx.find("ld.global"));
    EXPECT_THAT(ptx, Not(HasSubstr(".nc")));
  }
  EXPECT_THAT(Case(kSilu, "sm_80").code(), Not(HasSubstr("griddepcontrol")));
}

TEST(MapCode, FloatOperationsAreNeverFusedOrApproximate) {
  const Call call{R"(kernel all(a: f32[64], b: f32[64]) -> (y: f16[64]) {
                       y[i] = f16((sqrt(a[i] * b[i] + a[i]) / b[i] - a[i]) * b[i])
                     })"};
  const std::string ptx = Case(call, "sm_90a").code();
  for (const char* operation : {"mul", "add", "sub", "div", "sqrt"}) {
    EXPECT_THAT(ptx, HasSubstr(fmt::format("{}.rn.f32", operation)));
    EXPECT_THAT(ptx, Not(HasSubstr(fmt::format("{}.f32", operation))));
  }
  for (const char* shortcut : {"fma", "approx", "ftz"}) EXPECT_THAT(ptx, Not(HasSubstr(shortcut)));
  EXPECT_THAT(inspect({"llvm-objdump-22", "-d"}, Case(call, "gfx942").code()),
              Not(HasSubstr("v_fma_mix")));
}

// ptxas gets some of them wrong.
TEST(MapCode, PairsOfShortIntegersAreSplit) {
  const Case item(
      {R"(kernel k(x: i16[dyn N]) -> (y: i16[N]) { y[n] = i16(max(x[n], 3) + 5) })", "N=4096"},
      "sm_90a");
  const std::string code = item.code("map vector=16");
  EXPECT_THAT(code, HasSubstr("add.s16 a1, a1, b1;"));
  EXPECT_THAT(code, Not(::testing::ContainsRegex("[su]16x2")));
  EXPECT_EQ(codegen::map::split_packed_integers("\tmin.relu.s16x2 \t%r3, %r1, %r2;\n\tret;"),
            "\t{ .reg .b16 a0, a1, b0, b1; mov.b32 {a0, a1}, %r1; mov.b32 {b0, b1}, %r2; "
            "min.s16 a0, a0, b0; max.s16 a0, a0, 0; min.s16 a1, a1, b1; max.s16 a1, a1, 0; "
            "mov.b32 %r3, {a0, a1}; }\n\tret;");
  if (codegen::program_candidates("ptxas").empty()) GTEST_SKIP() << "no ptxas";
  EXPECT_THAT(run_ptxas(code, "sm_90a"), HasSubstr(kNoSpills));
}

TEST(MapCode, TheExponentialNeedsNoTestForNan) {
  EXPECT_THAT(Case(kSilu, "sm_90a").code(), Not(::testing::ContainsRegex("setp\\.(nan|num)")));
}

TEST(MapCode, StaticShapesNeedNoDivision) {
  for (const Call& call : {kSilu, kGather, kPad}) {
    EXPECT_THAT(Case(call, "sm_90a").code(), Not(::testing::ContainsRegex("(div|rem)\\.[su]")));
  }
}

TEST(MapRoute, AllThatDecidesTheCodeIsInItsIdentity) {
  std::set<std::string> identities;
  const auto is_new = [&](const Case& variant, std::string_view schedule = "map") {
    return identities.insert(variant.lower(schedule).steps[0].unit.identity).second;
  };
  Case base(kSilu, "sm_90a");
  EXPECT_TRUE(is_new(base));
  EXPECT_FALSE(is_new({{"silu_and_mul", "F=bf16 T=1 D=9216"}, "sm_90a"}));
  EXPECT_TRUE(is_new({{"silu_and_mul", "F=f16 T=1 D=9216"}, "sm_90a"}));
  EXPECT_TRUE(is_new({{"silu_and_mul", "F=bf16 T=1 D=9224"}, "sm_90a"}));
  EXPECT_TRUE(is_new({kSilu, "sm_80"}));
  EXPECT_TRUE(is_new(base, "map unroll=2"));
  base.problem.layouts[0].alignment = 8;
  EXPECT_TRUE(is_new(base));
  base.problem.layouts[1].unit_stride = false;
  EXPECT_TRUE(is_new(base));
  base.problem.target.emulated = true;
  EXPECT_TRUE(is_new(base));
  EXPECT_THAT(Case(kSilu, "host").lower().steps[0].unit.identity, HasSubstr("+sse2"));
}

TEST(MapRoute, RefusesKnobsItCannotHonour) {
  const Case gpu(kSilu, "gfx942");
  EXPECT_TRUE(codegen::is_legal(gpu.problem, codegen::parse_schedule("map threads=64 unroll=3")));
  for (const char* knobs :
       {"threads=32", "threads=96", "threads=2048", "threads=64 group=128", "vector=0", "vector=64",
        "unroll=-1", "stream=4", "fuse=1", "colour=1"}) {
    EXPECT_FALSE(
        codegen::is_legal(gpu.problem, codegen::parse_schedule(std::string("map ") + knobs)))
        << knobs;
  }
  EXPECT_FALSE(codegen::is_legal(Case(kSilu, "host").problem, {{"map", {{"threads", 128}}}}));
}

TEST(MapRoute, AGridPastTheLimitIsAnError) {
  const codegen::Executable executable = Case(kSilu, "sm_90a").lower();
  EXPECT_EQ(runtime::workspace_bytes(executable, std::array{int64_t{1} << 22}), 0);
  EXPECT_THAT([&] { runtime::workspace_bytes(executable, std::array{int64_t{1} << 36}); },
              ThrowsMessage<Error>(HasSubstr("at most 2147483647 blocks")));
}

TEST(MapRoute, LargeScattersAreNotQuadratic) {
  EXPECT_EQ(Case({"scatter", "F=bf16 M=64 P=32768 K=128"}, "sm_90a").lower().steps.size(), 1);
  for (const char* target : {"sm_90a", "host"}) {
    EXPECT_EQ(Case({"scatter", "F=bf16 M=65536 P=32768 K=128"}, target).lower().steps.size(), 3);
  }
}

TEST(MapRoute, AFatalErrorInLlvmIsAnException) {
  namespace map = codegen::map;
  map::MlirModule module;
  map::Builder b(module);
  b.function("wrong", {}, R"(passthrough = ["nounwind"])",
             [&](const map::Values&) { b.intrinsic("amdgcn.s.barrier", {}, std::nullopt); });
  // In a child, because what LLVM was working on is leaked.
  const auto fail_and_go_on = [&] {
    EXPECT_THAT([&] { map::compile(module, find_target("host")); },
                ThrowsMessage<Error>(HasSubstr("Cannot select")));
    EXPECT_THAT(Case(kSilu, "gfx942").code(), ::testing::StartsWith("\177ELF"));
  };
  EXPECT_TRUE(Forked(fail_and_go_on).passes());
}

TEST(MapRoute, LinkingLeavesSignalHandlersAlone) {
  const auto before = std::signal(SIGINT, SIG_DFL);
  Case(kGather, "gfx90a").code();
  EXPECT_EQ(std::signal(SIGINT, before), SIG_DFL);
}

TEST(HostModule, RefusesWhatItCannotLoad) {
  EXPECT_THAT([] { codegen::HostModule("not an object", "f"); },
              ThrowsMessage<Error>(HasSubstr("can't read host code")));
  EXPECT_THAT([] { codegen::HostModule(Case(kSilu, "host").code(), "absent"); },
              ThrowsMessage<Error>(HasSubstr("no function 'absent'")));
}

}  // namespace
}  // namespace isobit::testing
