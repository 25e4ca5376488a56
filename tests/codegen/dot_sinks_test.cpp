// Stages that nearly match a sink. One that a launch takes over must keep its bits, and one that
// differs in what it computes must not be taken over.
#include "codegen/contraction.h"
#include "tests/codegen/dot_calls.h"

namespace isobit::testing::dots {
namespace {

struct Variant {
  bool is_fused;
  std::string_view first;
  std::string_view second;
};

// `schedule` is of the product, and has the knob that fuses.
void check_variant(const std::string& text, const char* bindings, const Variant& variant,
                   std::string_view schedule) {
  SCOPED_TRACE(text);
  Call call{text, bindings};
  call.options.index_limit = 3;
  call.options.unit = MatrixUnit::Hopper;
  const Trial trial(call.kernel, call.bindings, call.options);
  const codegen::Problem problem = trial.problem(find_target("sm_90a"));
  codegen::Schedule whole = codegen::default_schedule(problem, trial.dyn());
  whole[0] = codegen::parse_schedule(schedule)[0];
  ASSERT_EQ(codegen::is_legal(problem, whole), variant.is_fused);
  EXPECT_EQ(problem.plan.stages[0].contraction->sinks.obstacle.empty(), variant.is_fused);
  if (variant.is_fused) check("sm_90a", call, schedule);
}

TEST(Sinks, QuantiseOnlyWhatIsAQuantiser) {
  constexpr std::string_view kPeak = "max(j < 128 where 128*b + j < N: abs(z[t, 128*b + j]))";
  constexpr std::string_view kCode = "z[t, n] / peak[t, n / 128]";
  for (const Variant& variant : std::initializer_list<Variant>{
           {true, kPeak, kCode},
           {true, "max(j < 128 where j + (b << 7) < N: z[t, j + b*128] * z[t, (b << 7) + j])",
            "z[t, n] * 2.0 - peak[t, n >> 7]"},
           {false, "max(j < 64 where 128*b + j < N: abs(z[t, 128*b + j]))", kCode},
           {false, "max(j < 128 where 128*b + j < N - 1: abs(z[t, 128*b + j]))", kCode},
           {false, "max(j < 128 where 128*b + j < N: abs(z[0, 128*b + j]))", kCode},
           {false, "max(j < 128 where 128*b + j < N: abs(z[t, 128*b + j]) + f32(j))", kCode},
           {false, "sum(j < 128 where 128*b + j < N: abs(z[t, 128*b + j]))", kCode},
           {false, kPeak, "z[t, N - 1 - n] / peak[t, n / 128]"},
           {false, kPeak, "z[t, n] / peak[t, n / 256]"},
           {false, kPeak, "z[t, n] / peak[t, n / 128] + w[n, 0]"}}) {
    const std::string text = fmt::format(R"(
kernel quantised(x: bf16[dyn T, K], w: bf16[N, K]) -> (y: e4m3[T, N], s: f32[T, (N + 127) / 128])
    requires T > 0 {{
  let z[t, n] = bf16(dot(k: x[t, k], w[n, k]))
  let peak[t, b] = {}
  s[t, b] = peak[t, b]
  y[t, n] = e4m3({})
}})",
                                         variant.first, variant.second);
    check_variant(text, "T=19 N=208 K=64", variant, "wgmma rows=32 quantize=1");
  }
}

TEST(Sinks, CombineOnlyWhatAddsUpARun) {
  for (const Variant& variant : std::initializer_list<Variant>{
           {true, "sum(s < S: z[t, s, n])"},
           {true, "fold(s < S where id[t, s] > 0: z[t, s, n], x[t, s]) + x[t, 0]"},
           {false, "sum(s < S - 1: z[t, s + 1, n])"},
           {false, "sum(s < S: z[t, s, N - 1 - n])"},
           {false, "sum(s < S: z[T - 1 - t, s, n])"},
           {false, "sum(s < S: z[t, s, n] * z[t, S - 1 - s, n])"},
           {false, "max(s < S: z[t, s, n])"}}) {
    const std::string text = fmt::format(R"(
kernel combined(x: bf16[dyn T, K], w: bf16[3, N, K], id: index[T, S]) -> (y: f32[T, N]) {{
  let z[t, s, n] = bf16(dot(k: x[t, k], w[id[t, s], n, k]))
  y[t, n] = {}
}})",
                                         variant.first);
    check_variant(text, "T=3 S=3 N=24 K=64", variant, "mma rows=1 scan=1 combine=1");
  }
}

TEST(Sinks, OverlapTheNextProductsWhenConsumersTakeTurns) {
  check("sm_90a", {"gemm", "M=70 N=328 K=904 F=bf16"}, "wgmma turns=1 rows=32 box=1");
  Call layer{"moe", "T=40 E=2 S=2 H=328 I=128 F=f16"};
  layer.options.index_limit = 2;
  check("sm_90a", layer,
        "wgmma turns=1 rows=16 cluster=2 claim=1 | wgmma turns=1 rows=48 slices=2 span=4");
}

}  // namespace
}  // namespace isobit::testing::dots
