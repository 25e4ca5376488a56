// Runs the dot templates on the emulated GPU, and compares every bit with the reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "reference/reference.h"
#include "runtime/pipeline.h"
#include "runtime/specialization.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/float16.h"
#include "support/function_ref.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing {
namespace {

// Gathered rows, a bias for each group and column, a scale for each row, and f32 results.
constexpr std::string_view kAdapter = R"(
kernel adapter<F>(x: F[dyn P, K], token: index[dyn M], group: index[M], w: F[G, N, K],
                  bias: f32[G, N], scale: F[M], inout y: f32[M, N]) {
  let z[m, n] = dot(k: x[token[m], k], w[group[m], n, k]) + bias[group[m], n]
  y[m, n] = y[m, n] + max(z[m, n], 0) * scale[m] / sqrt(abs(z[m, n]) + 1)
})";

enum class Layout { Compact, Padded, Misaligned, Transposed };

struct Call {
  std::string kernel;  // A shipped name, or "adapter".
  Bindings bindings;
  std::map<std::string, Layout> layouts;
  double scale = 1;        // Of the floats.
  bool one_group = false;  // Every index is 1.
};

// A tensor that ends just before a guard page, in a buffer that is otherwise poison.
class Guarded {
 public:
  Guarded(runtime::Device& device, TensorView compact, Layout layout)
      : view_(arrange(compact, layout)), buffer_(device, round_up(span_bytes() + 16, 256)) {
    const int64_t shift = layout == Layout::Misaligned ? size_of(view_.dtype) : 0;
    offset_ = buffer_.bytes() - round_up(span_bytes() + shift, 16) + shift;
    view_.data = buffer_.data() + offset_;
  }

  const TensorView& view() const { return view_; }

  void fill(FunctionRef<double()> next) const {
    for (int64_t i = 0; i < view_.elements(); ++i) {
      int64_t at = 0;
      for (int64_t axis = 0, rest = i; axis < view_.rank; rest /= view_.shape[axis++]) {
        at += rest % view_.shape[axis] * view_.strides[axis];
      }
      store_double(buffer_.data() + offset_ + at * size_of(view_.dtype), view_.dtype, next());
    }
  }

  // A view of a copy, which is for the reference to write.
  TensorView copy_for_reference() {
    expected_.assign(buffer_.data(), buffer_.data() + buffer_.bytes());
    TensorView copy = view_;
    copy.data = expected_.data() + offset_;
    return copy;
  }

  // The gaps and edges count too. No expected value is a NaN, so the bytes must be equal.
  std::string difference() const {
    const auto [ours, theirs] =
        std::ranges::mismatch(std::span(buffer_.data(), buffer_.bytes()), expected_);
    if (theirs == expected_.end()) return "";
    const int64_t size = size_of(view_.dtype);
    const int64_t at = (theirs - expected_.begin()) / size * size;
    return fmt::format("element {} is {}, not {}", (at - offset_) / size,
                       load_double(buffer_.data() + at, view_.dtype),
                       load_double(&expected_[at], view_.dtype));
  }

 private:
  static TensorView arrange(TensorView view, Layout layout) {
    const int last = view.rank - 1;
    if (last < 1 || layout == Layout::Compact) return view;
    if (layout == Layout::Transposed) {
      view.strides[last] = view.shape[last - 1];
      view.strides[last - 1] = 1;
      return view;
    }
    view.strides[last - 1] = round_up(view.shape[last], 8) + (layout == Layout::Padded ? 8 : 3);
    for (int axis = last - 2; axis >= 0; --axis) {
      view.strides[axis] = view.strides[axis + 1] * view.shape[axis + 1];
    }
    return view;
  }

  int64_t span_bytes() const {
    if (view_.elements() == 0) return 0;
    int64_t last = 0;
    for (int axis = 0; axis < view_.rank; ++axis) {
      last += (view_.shape[axis] - 1) * view_.strides[axis];
    }
    return (last + 1) * size_of(view_.dtype);
  }

  TensorView view_;
  runtime::Buffer buffer_;
  int64_t offset_ = 0;
  std::vector<std::byte> expected_;
};

// Gives the schedule of a Dot stage.
using Chooser = FunctionRef<codegen::StageSchedule(std::vector<codegen::StageSchedule> offered)>;

void fill_input(const Guarded& tensor, bool is_index, const Call& call, std::mt19937& random) {
  const auto& sizes = call.bindings.sizes;
  const int64_t groups = sizes.contains("E")   ? sizes.at("E")
                         : sizes.contains("G") ? sizes.at("G")
                                               : 1;
  const double wild[] = {-1, -2, 1.0 * groups, INT32_MAX};
  tensor.fill([&]() -> double {
    if (!is_index) return std::normal_distribution(0.0, 0.25 * call.scale)(random);
    if (call.one_group) return 1;
    return random() % 8 == 0 ? wild[random() % 4] : random() % groups;
  });
}

void check(std::string_view target, const Call& call, Chooser choose, uint32_t seed = 1) {
  const auto device = emulated_device(target, 2, seed);
  const Kernel kernel =
      call.kernel == "adapter" ? Kernel::from_source(kAdapter) : Kernel::load(call.kernel);
  const language::Definition& definition = runtime::definition_of(kernel);
  const language::Program program = language::specialize(definition, call.bindings);
  const std::vector<int64_t> dyn = language::dyn_values(program, call.bindings);

  std::mt19937 random(seed);
  std::vector<Guarded> tensors;
  std::vector<TensorView> views;
  std::vector<TensorView> expected;
  for (const language::Tensor& declared : program.tensors) {
    const auto layout = call.layouts.find(declared.name);
    Guarded& tensor =
        tensors.emplace_back(*device, runtime::compact_view(program, views.size(), dyn),
                             layout == call.layouts.end() ? Layout::Compact : layout->second);
    if (declared.role != Role::Output) fill_input(tensor, declared.is_index, call, random);
    views.push_back(tensor.view());
    expected.push_back(tensor.copy_for_reference());
  }
  reference::interpret(program, expected, dyn, {.unit = device->target().unit});

  const codegen::Problem problem =
      runtime::specialize(definition, call.bindings, device->target(), views).problem;
  codegen::Schedule schedule = codegen::default_schedule(problem, dyn);
  for (int stage = 0; stage < std::ssize(schedule); ++stage) {
    if (problem.plan.stages[stage].kind != codegen::Stage::Dot) continue;
    schedule[stage] = choose(codegen::stage_schedules(problem, stage, dyn));
  }
  SCOPED_TRACE(fmt::format("{} {} on {}: {}", call.kernel, to_string(call.bindings), target,
                           to_string(schedule)));
  const runtime::Pipeline pipeline(*device, problem, schedule);
  const runtime::Buffer workspace(*device, pipeline.workspace_bytes(dyn));
  ASSERT_NO_THROW(pipeline.run(views, dyn, workspace.data(), nullptr));
  for (size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_EQ(tensors[i].difference(), "") << program.tensors[i].name;
  }
}

// `schedule` lists the Dot stages alone. Its last entry serves any further ones.
void check(std::string_view target, const Call& call, std::string_view schedule) {
  const codegen::Schedule stages = codegen::parse_schedule(schedule);
  size_t next = 0;
  check(target, call,
        [&](const auto& /*offered*/) { return stages[std::min(next++, stages.size() - 1)]; });
}

Call gemm(int64_t m, int64_t n, int64_t k, DType dtype = DType::BF16) {
  return {"gemm", {{{"M", m}, {"N", n}, {"K", k}}, {{"F", dtype}}}};
}

Call moe(int64_t t, int64_t e, int64_t s, int64_t h, int64_t i, DType dtype = DType::BF16) {
  return {"moe", {{{"T", t}, {"E", e}, {"S", s}, {"H", h}, {"I", i}}, {{"F", dtype}}}};
}

Call adapter(int64_t m, int64_t g, int64_t n, int64_t k, DType dtype = DType::F16) {
  return {
      "adapter",
      {{{"P", g}, {"M", m}, {"G", g}, {"N", n}, {"K", k}}, {{"F", dtype}, {"group", DType::I32}}}};
}

Call with(Call call, Layout layout, std::initializer_list<const char*> names) {
  for (const char* name : names) call.layouts[name] = layout;
  return call;
}

Call on_one_expert(Call call) {
  call.one_group = true;
  return call;
}

TEST(EmulatedMma, Dense) {
  check("sm_80", gemm(37, 70, 328), "mma rows=32 waves=2 slices=2 buffers=3");
  check("sm_90a", with(gemm(3, 17, 133, DType::F16), Layout::Padded, {"a", "b", "c"}),
        "mma rows=4 buffers=4");
}

TEST(EmulatedMma, AnyLayout) {
  const Call call = with(gemm(19, 33, 77), Layout::Misaligned, {"a"});
  check("sm_80", with(call, Layout::Transposed, {"b", "c"}), "mma rows=16 waves=2");
}

TEST(EmulatedMma, SortedExperts) {
  check("sm_90a", moe(21, 5, 2, 200, 48), "mma rows=8 waves=2 buffers=3");
  check("sm_90a", on_one_expert(moe(21, 5, 2, 200, 48)), "mma rows=8 waves=2 buffers=3");
}

TEST(EmulatedMma, ScannedExperts) {
  check("sm_80", moe(9, 3, 4, 40, 1, DType::F16), "mma rows=4 scan=1");
  check("sm_90a", moe(3, 4, 3, 72, 136), "mma rows=1 scan=1 | mma rows=1 scan=1 combine=1");
}

TEST(EmulatedMma, OwnEpilogueAndASortOfSeveralBlocks) {
  check("sm_90a", adapter(4200, 70, 3, 8), "mma rows=64 waves=4");
}

TEST(EmulatedWgmma, Dense) {
  check("sm_90a", gemm(70, 136, 200), "wgmma rows=32");
  check("sm_90a", with(gemm(45, 131, 133, DType::F16), Layout::Padded, {"a", "b"}),
        "wgmma rows=48 unit=8 consumers=1 slices=2 depth=128 blocks=1");
}

TEST(EmulatedWgmma, ManyStepsAndRegisters) {
  check("sm_90a", gemm(150, 24, 448), "wgmma rows=256");
}

TEST(EmulatedWgmma, Experts) {
  check("sm_90a", moe(30, 3, 2, 136, 72), "wgmma rows=16 consumers=1 blocks=2");
  check("sm_90a", on_one_expert(moe(30, 3, 2, 136, 72)), "wgmma rows=16 consumers=1 blocks=2");
}

TEST(EmulatedWgmma, Clusters) {
  check("sm_90a", moe(40, 3, 2, 72, 64, DType::F16), "wgmma rows=16 cluster=2");
}

TEST(EmulatedWgmma, OwnEpilogue) { check("sm_90a", adapter(50, 3, 70, 72), "wgmma rows=32"); }

TEST(EmulatedMfma, Dense) {
  check("gfx942", gemm(140, 136, 136), "mfma rows=128 row_waves=2 slices=4");
  check("gfx90a", with(gemm(5, 33, 301, DType::F16), Layout::Padded, {"a", "b", "c"}),
        "mfma waves=1 depth=128 buffers=1");
}

TEST(EmulatedMfma, AnyLayout) {
  const Call call = with(gemm(19, 33, 77), Layout::Misaligned, {"a"});
  check("gfx942", with(call, Layout::Transposed, {"b", "c"}), "mfma rows=32 waves=2");
}

TEST(EmulatedMfma, Experts) {
  check("gfx942", moe(30, 3, 2, 200, 48), "mfma rows=32 waves=4 row_waves=2 buffers=1");
  check("gfx90a", moe(7, 4, 3, 40, 1, DType::F16), "mfma waves=1 scan=1");
}

TEST(EmulatedMfma, OwnEpilogue) { check("gfx90a", adapter(150, 70, 21, 24), "mfma waves=2"); }

TEST(EmulatedMfma, SumsThatUnderflow) {
  Call call = gemm(16, 16, 8);
  call.scale = 0x1p-76;
  check("gfx942", call, "mfma waves=1");
}

// --gtest_random_seed=N draws other cases.
TEST(EmulatedDot, RandomCallsUnderOfferedSchedules) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto up_to = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
  for (const char* target : {"sm_80", "sm_90a", "sm_90a", "gfx90a", "gfx942"}) {
    const auto size = [&] { return random() % 4 == 0 ? up_to(150) : 8 * up_to(20); };
    const DType dtype = random() % 2 == 0 ? DType::F16 : DType::BF16;
    const std::array calls{gemm(up_to(150), size(), size(), dtype),
                           moe(up_to(1 << up_to(6)), up_to(6), up_to(3), size(), size(), dtype),
                           adapter(up_to(100), up_to(5), size(), size(), dtype)};
    Call call = calls[random() % calls.size()];
    for (const char* name : {"a", "b", "c", "x", "w", "w13", "w2", "y", "expert"}) {
      if (random() % 3 == 0) call.layouts[name] = static_cast<Layout>(random() % 4);
    }
    check(target, call, [&](auto offered) { return offered[random() % offered.size()]; }, random());
  }
}

}  // namespace
}  // namespace isobit::testing
