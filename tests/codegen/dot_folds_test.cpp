// Folds of dots and 8-bit floats, in every main loop.
#include <array>

#include "codegen/dot/scaling.h"
#include "tests/codegen/dot_calls.h"

namespace isobit::testing::dots {
namespace {

// The first product of a block-scaled MoE layer, whose experts go through a map.
constexpr std::string_view kGated = R"(
kernel gated<Q, F>(x: Q[dyn T, H], x_scale: f32[T, (H + 127) / 128], w: Q[E, 2*I, H],
                   w_scale: f32[E, (2*I + 127) / 128, (H + 127) / 128],
                   id: index[T, S], place: index[E]) -> (y: F[T, S, I]) {
  let both[t, s, n] = fold(b < (H + 127) / 128:
      dot(k < 128 where 128*b + k < H: x[t, 128*b + k], w[place[id[t, s]], n, 128*b + k]),
      x_scale[t, b] * w_scale[place[id[t, s]], n / 128, b])
  y[t, s, i] = F(both[t, s, i] * both[t, s, I + i])
})";

Call gated(int t, int e, int s, int h, int i, std::string_view codes,
           std::string_view out = "f32") {
  Call call{kGated, fmt::format("T={} E={} S={} H={} I={} Q={} F={}", t, e, s, h, i, codes, out)};
  call.options.index_limit = e;
  return call;
}

// `term` is that of a fold over blocks of B, and DOT in it stands for the block's dot.
std::string scaled(std::string term) {
  term.replace(term.find("DOT"), 3,
               "dot(k < B where B*b + k < K: x[m, B*b + k], w[id[m], n, B*b + k])");
  return fmt::format(R"(
kernel scaled<Q>(x: Q[dyn M, K], w: Q[3, N, K], id: index[M], by_row: bf16[M, 4],
                 by_column: f32[3, 2*N + 200, 4], by_more: f32[9, N, 4], by_both: f32[M, N, 4],
                 unused: u8[B]) -> (y: f32[M, N]) {{
  y[m, n] = fold(b < (K + B - 1) / B: {})
}})",
                     term);
}

Call call_of(std::string_view text, std::string bindings) {
  Call call{text, std::move(bindings)};
  call.options.index_limit = 3;
  return call;
}

codegen::Problem problem_of(const Call& call, std::string_view target_name) {
  const language::Definition kernel = parse_kernel(call.kernel);
  const Bindings bindings = language::bind(kernel, {}, parse_bindings(call.bindings));
  return runtime::specialize(kernel, bindings, find_target(target_name)).problem;
}

// A planner that stored the terms would give the same bits, and test none of this.
void check_fold(std::string_view target, const Call& call, std::string_view schedule) {
  const codegen::Problem problem = problem_of(call, target);
  ASSERT_EQ(problem.plan.stages.size(), 1) << call.kernel;
  EXPECT_TRUE(codegen::dot::Gemm(problem, 0).folds());
  check(target, call, schedule);
}

TEST(EmulatedFolds, BlockScalesWithEdgeBlocks) {
  check_fold("sm_80", gated(9, 3, 2, 272, 192, "e4m3"), "mma rows=8 waves=2 slices=4 depth=128");
  check_fold("sm_100", gated(3, 3, 2, 336, 72, "e4m3"), "mma rows=1 scan=1 depth=256");
  check_fold("sm_90a", gated(30, 2, 2, 144, 24, "e4m3fnuz"), "mma rows=32 waves=2 depth=128");
  check_fold("gfx90a", gated(9, 3, 2, 272, 192, "e4m3"), "mfma waves=2 slices=2 buffers=1");
  check_fold("gfx942", gated(40, 2, 2, 336, 72, "e4m3fnuz"), "mfma rows=32 waves=2 depth=128");
}

TEST(EmulatedFolds, OfSixteenBitOperands) {
  check_fold("sm_90a", gated(5, 3, 2, 200, 72, "bf16"), "mma rows=4 scan=1 depth=64 buffers=3");
  check_fold("sm_90a", gated(25, 3, 2, 200, 72, "bf16"), "wgmma rows=32 consumers=1 depth=128");
  check_fold("gfx942", gated(5, 3, 2, 328, 24, "f16"), "mfma waves=1 depth=256 buffers=1");
}

TEST(EmulatedFolds, AnyLayout) {
  const Call call = gated(7, 2, 2, 141, 19, "e4m3");
  for (const Call& placed : {call.with(Placing::Pitched, {"x", "w"}),
                             call.with(Placing::Transposed, {"w", "x_scale", "w_scale"})}) {
    check_fold("sm_80", placed, "mma rows=8 waves=2 depth=128");
    check_fold("gfx90a", placed, "mfma waves=2");
  }
}

TEST(EmulatedFolds, AnyTerm) {
  for (const char* term : {"DOT", "DOT * by_row[m, b] * by_column[id[m], n, b]",
                           "by_column[id[m], n / 2, 0] + f32(b), max(DOT, by_row[0, 0])",
                           "if n < m then DOT else 1.0, by_both[m, n, b] + by_more[id[m], n, b]"}) {
    const std::string text = scaled(term);
    const Call call = call_of(text, "M=13 N=40 K=400 B=256 Q=e4m3");
    check_fold("sm_80", call, "mma rows=8 slices=2 depth=128");
    check_fold("sm_90a", call, "wgmma rows=16 consumers=1 depth=256");
    check_fold("gfx942", call, "mfma waves=1 slices=2");
  }
}

TEST(Scaling, FindsTheColumnsThatShareScales) {
  const auto shared = [](const Call& call) {
    const codegen::Problem problem = problem_of(call, "sm_80");
    return codegen::dot::Scaling(codegen::dot::Gemm(problem, 0)).columns;
  };
  EXPECT_EQ(shared(gated(1, 2, 2, 256, 256, "e4m3")), 128);
  EXPECT_EQ(shared(gated(1, 2, 2, 256, 192, "e4m3")), 64);
  EXPECT_EQ(shared(gated(1, 2, 2, 256, 19, "e4m3")), 1);
  for (const auto& [index, columns] : {std::pair{"0", 128},
                                       {"n", 1},
                                       {"n / 256", 128},
                                       {"n / 96", 32},
                                       {"n >> 4", 16},
                                       {"(2*n + 1) / 128", 64},
                                       {"(2*n + 2) / 128", 1},
                                       {"(3*n) / 128", 1},
                                       {"n / 64 + (n + 8) / 64", 8}}) {
    const std::string text = scaled(fmt::format("DOT, by_column[id[m], {}, b]", index));
    EXPECT_EQ(shared(call_of(text, "M=1 N=512 K=256 B=128 Q=e4m3")), columns) << index;
  }
}

TEST(Scaling, LoadsARowsScaleOnceForBothDots) {
  const codegen::Problem problem = problem_of(gated(1, 2, 2, 256, 256, "e4m3"), "sm_80");
  const codegen::dot::Scaling scaling{codegen::dot::Gemm(problem, 0)};
  EXPECT_EQ(scaling.row_bytes(), 4);
  EXPECT_EQ(scaling.column_bytes(), 8);
}

// Each of the 256 codes is an operand, and is widened in the epilogue, beside every quarter of a
// step between two codes, and floats that no code is near.
TEST(EmulatedFloat8, EveryCodeWidensAndRounds) {
  constexpr std::string_view kCodes = R"(
kernel codes<Q>(x: Q[dyn M, 1], w: Q[N, 1], code: Q[M, N], wild: f32[M, N]) -> (y: Q[M, N]) {
  let product[m, n] = dot(k: x[m, k], w[n, k])
  y[m, n] = Q(if m < 8 then product[m, n] else if m < 16 then wild[m, n]
              else code[m, n] * (1.0 + f32(m - 16) / 32.0))
})";
  for (const char* dtype : {"e4m3", "e4m3fnuz"}) {
    Call call{kCodes, fmt::format("M=24 N=600 Q={}", dtype)};
    call.options.special_floats = true;
    check("sm_80", call, "mma rows=32 waves=4 depth=128");
    check("gfx90a", call, "mfma rows=32");
  }
}

TEST(EmulatedFloat8, HoppersOwnRuleIsNotWidened) {
  const codegen::Problem problem = problem_of(gated(1, 2, 2, 256, 64, "e4m3"), "sm_90a");
  EXPECT_FALSE(codegen::is_legal(problem, codegen::parse_schedule("mma depth=128")));
}

// --gtest_random_seed=N draws other cases.
TEST(EmulatedFolds, RandomCallsUnderOfferedSchedules) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
  const auto size = [&](int most) {
    return random() % 4 == 0 ? up_to(most) : 16 * up_to(most / 16);
  };
  for (const char* target : {"sm_80", "sm_89", "sm_100", "gfx90a", "gfx942"}) {
    const char* codes = std::array{"e4m3", "e4m3", "e4m3fnuz", "bf16"}[random() % 4];
    const char* out = std::array{"f32", "bf16", "e4m3"}[random() % 3];
    Call call =
        gated(up_to(2 << up_to(5)), up_to(5), up_to(3), 128 + size(400), size(200), codes, out);
    call.options.seed = random();
    scatter_layouts(call, {"x", "x_scale", "w", "w_scale", "id", "y"}, random);
    check(target, call, [&](auto offered) { return offered[random() % offered.size()]; });
  }
}

}  // namespace
}  // namespace isobit::testing::dots
