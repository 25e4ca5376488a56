// Compiles every shipped kernel for AMD, and reads the code objects with LLVM's tools.
#include <gmock/gmock.h>

#include <set>

#include "codegen/toolchains/amd_tools.h"
#include "isobit/selftest.h"
#include "language/unparse.h"
#include "runtime/calls/specialization.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"
#include "tests/common/process.h"
#include "tests/common/scratch.h"
#include "tests/common/trial.h"

namespace isobit::testing {
namespace {

using namespace ::testing;

// The metadata and the instructions of a code object with one kernel.
class CodeObject {
 public:
  struct Parameter {
    std::string kind;
    int64_t offset = 0;
    int64_t size = 0;
  };

  explicit CodeObject(const codegen::Code& code) {
    const ScratchFolder folder;
    const std::string path = folder.path() / "kernel.hsaco";
    write_file(path, code.bytes);
    read_metadata(run_process({"llvm-readelf-22", "--notes", path}).output);
    instructions = run_process({"llvm-objdump-22", "--disassemble", path}).output;
  }

  int64_t number(const std::string& key) const { return std::stoll(fields.at(key)); }

  std::map<std::string, std::string> fields;
  std::vector<Parameter> parameters;  // But for the runtime's hidden ones.
  std::string instructions;

 private:
  // The keys are in alphabetical order, so a parameter's kind comes last.
  void read_metadata(const std::string& text) {
    for (std::string_view line : split(text, '\n')) {
      if (line.starts_with("- ")) line.remove_prefix(2);
      const size_t colon = line.find(':');
      if (colon == std::string_view::npos) continue;
      const std::string key(line.substr(0, colon));
      const std::string& value = fields[key] = trim(line.substr(colon + 1));
      if (key == ".value_kind" && !value.starts_with("hidden_")) {
        parameters.push_back({value, number(".offset"), number(".size")});
      }
    }
  }
};

void expect_fits_its_launch(const CodeObject& code, const codegen::Step& step,
                            const Target& target) {
  EXPECT_EQ(code.fields.at(".symbol"), step.unit.symbol + ".kd");
  EXPECT_EQ(code.fields.at("amdhsa.target"), fmt::format("amdgcn-amd-amdhsa--{}", target.name));
  EXPECT_EQ(code.number(".wavefront_size"), 64);
  EXPECT_GE(code.number(".max_flat_workgroup_size"), step.threads);
  EXPECT_LE(code.number(".group_segment_fixed_size") + step.shared_bytes, target.shared_bytes);
  ASSERT_EQ(code.parameters.size(), step.arguments.size());
  for (size_t i = 0; i < step.arguments.size(); ++i) {
    const bool is_pointer = step.arguments[i].kind == codegen::Argument::Pointer;
    EXPECT_THAT(code.parameters[i], FieldsAre(is_pointer ? "global_buffer" : "by_value", 8 * i, 8));
  }
}

void expect_good_code(const CodeObject& code, const codegen::Step& step) {
  EXPECT_EQ(code.number(".private_segment_fixed_size"), 0) << "it uses scratch memory";
  const auto has = [&](std::string_view instruction) {
    return code.instructions.find(instruction) != std::string::npos;
  };
  EXPECT_TRUE(has("s_endpgm"));
  EXPECT_FALSE(has("v_fma_mixlo_f16") || has("v_fma_mixhi_f16")) << "they lose the sign of zero";
  const bool is_dot = step.unit.symbol == "isobit_mfma";
  EXPECT_EQ(has("v_mfma_f32_16x16x16"), is_dot || step.unit.symbol == "isobit_attention_loop");
  EXPECT_TRUE(!is_dot || (has("global_load_dwordx4") && has("ds_read_b128")));
}

bool has_hiprtc() {
  try {
    return !codegen::hiprtc_version().empty();
  } catch (const Error&) {
    return false;
  }
}

// `stride` picks among each Dot stage's schedules, beginning with the default.
void check_case(const Case& item, const Target& target, std::set<std::string>& seen,
                size_t stride = SIZE_MAX / 2) {
  const auto specialization =
      runtime::specialize(runtime::definition_of(item.kernel), item.bindings, target);
  const codegen::Problem& problem = specialization.problem;
  const std::vector<int64_t> dyn = language::dyn_values(specialization.program, item.bindings);
  codegen::Schedule schedule = codegen::default_schedule(problem, dyn);
  const auto offered = codegen::stage_schedules(problem, 0, dyn);
  for (size_t choice = 0; choice < offered.size(); choice += stride) {
    schedule[0] = offered[choice];
    for (const codegen::Step& step : codegen::lower(problem, schedule).steps) {
      if (!seen.insert(step.unit.identity).second) continue;
      SCOPED_TRACE(fmt::format("{} of {} on {}: {}", step.unit.symbol, name_of(item), target.name,
                               to_string(schedule)));
      const CodeObject code(step.unit.compile());
      expect_fits_its_launch(code, step, target);
      expect_good_code(code, step);
    }
  }
}

bool has_dot(const Case& item) {
  return language::unparse(runtime::definition_of(item.kernel)).find("dot(") != std::string::npos;
}

// The two architectures take one 16-bit type each, which halves the time.
void check_shipped(bool with_dot, std::initializer_list<std::pair<const char*, DType>> targets) {
  std::set<std::string> seen;
  for (const Case& item : selftest_workload()) {
    const auto own = item.bindings.dtypes.find("F");
    const DType wanted = own == item.bindings.dtypes.end() ? DType::BF16 : own->second;
    for (const auto& [target, dtype] : targets) {
      if (has_dot(item) == with_dot && wanted == dtype) {
        check_case(item, find_target(target), seen);
      }
    }
  }
  EXPECT_GE(seen.size(), 2 * targets.size());
}

TEST(Hsaco, ShippedKernelsThroughMlir) {
  check_shipped(false, {{"gfx90a", DType::F16}, {"gfx942", DType::BF16}});
}

TEST(Hsaco, ShippedKernelsThroughHiprtc) {
  if (!has_hiprtc()) GTEST_SKIP() << "there is no hipRTC; set ROCM_PATH";
  check_shipped(true, {{"gfx90a", DType::F16}, {"gfx942", DType::BF16}});
}

TEST(Hsaco, LargeTiles) {
  if (!has_hiprtc()) GTEST_SKIP() << "there is no hipRTC; set ROCM_PATH";
  std::set<std::string> seen;
  const Bindings large = parse_bindings("M=8192 N=8192 K=4096 F=f16");
  check_case({Kernel::load("gemm"), large}, find_target("gfx942"), seen, 11);
}

std::string instructions_of(const char* kernel, const char* bindings, const char* target) {
  const auto artifacts =
      Kernel::load(kernel).compile(parse_bindings(bindings), target, Emit::Hsaco);
  return CodeObject({codegen::Code::Hsaco, artifacts.at(0).bytes}).instructions;
}

TEST(Hsaco, AlignedCopiesMove128Bits) {
  const auto is_wide = AllOf(HasSubstr("global_load_dwordx4"), HasSubstr("global_store_dwordx4"));
  for (const char* target : {"gfx90a", "gfx942"}) {
    EXPECT_THAT(instructions_of("gather", "M=4096 K=4096 F=bf16", target), is_wide);
    EXPECT_THAT(instructions_of("pad", "R=4000 C=4000 R2=4096 C2=4096 F=f16", target), is_wide);
  }
}

TEST(Hsaco, DotIsPortableWhereTheUnitIsUnknown) {
  internal::CaptureStderr();
  EXPECT_THAT(instructions_of("gemm", "N=64 K=64 F=bf16", "gfx950"),
              AllOf(HasSubstr("_mul_f32"), Not(HasSubstr("v_mfma"))));
  EXPECT_THAT(internal::GetCapturedStderr(), HasSubstr("gfx950 is unknown"));
}

}  // namespace
}  // namespace isobit::testing
