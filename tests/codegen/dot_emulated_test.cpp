// Runs the dot templates on the emulated GPU, and compares every bit with the reference.
#include <array>
#include <random>

#include "isobit/error.h"
#include "tests/codegen/dot_calls.h"

namespace isobit::testing::dots {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Gathered rows, a bias for each group and column, a scale for each row, and f32 results.
constexpr std::string_view kAdapter = R"(
kernel adapter<F>(x: F[dyn P, K], token: index[dyn M], group: index[M], w: F[G, N, K],
                  bias: f32[G, N], scale: F[M], inout y: f32[M, N]) {
  let z[m, n] = dot(k: x[token[m], k], w[group[m], n, k]) + bias[group[m], n]
  y[m, n] = y[m, n] + max(z[m, n], 0) * scale[m] / sqrt(abs(z[m, n]) + 1)
})";

Call gemm(int m, int n, int k, std::string_view dtype = "bf16") {
  return {"gemm", fmt::format("M={} N={} K={} F={}", m, n, k, dtype)};
}

// Some of the experts that it names are out of range, on both sides.
Call moe(int t, int e, int s, int h, int i, std::string_view dtype = "bf16") {
  Call call{"moe", fmt::format("T={} E={} S={} H={} I={} F={}", t, e, s, h, i, dtype)};
  call.options.index_limit = e;
  return call;
}

Call adapter(int m, int g, int n, int k, std::string_view dtype = "f16") {
  Call call{kAdapter, fmt::format("M={} P={} G={} N={} K={} F={} group=i32", m, g, g, n, k, dtype)};
  call.options.index_limit = g;
  return call;
}

Call misaligned_gemm() {
  return gemm(19, 33, 77).with(Placing::Shifted, {"a"}).with(Placing::Transposed, {"b", "c"});
}

TEST(EmulatedMma, Dense) {
  check("sm_80", gemm(37, 70, 328), "mma rows=32 waves=2 slices=2 buffers=3");
  check("sm_90a", gemm(3, 17, 133, "f16").with(Placing::Pitched, {"a", "b", "c"}),
        "mma rows=4 buffers=4");
  check("sm_90a", gemm(2, 40, 136), "mma rows=2 prefetch=1");
}

TEST(EmulatedMma, AnyLayout) { check("sm_80", misaligned_gemm(), "mma rows=16 waves=2"); }

TEST(EmulatedMma, SortedExperts) {
  const Call call = moe(31, 5, 2, 200, 48);
  check("sm_90a", call, "mma rows=8 waves=2 buffers=3");
  check("sm_90a", call.with(Placing::Broadcast, {"expert"}), "mma rows=8 waves=2 buffers=3");
}

TEST(EmulatedMma, ScannedExperts) {
  check("sm_80", moe(15, 3, 4, 40, 1, "f16"), "mma rows=4 scan=1");
  check("sm_90a", moe(3, 8, 3, 72, 136), "mma rows=1 scan=1 | mma rows=1 scan=1 combine=1");
}

TEST(EmulatedMma, OwnEpilogueAndASortOfSeveralBlocks) {
  check("sm_90a", adapter(4200, 70, 3, 8), "mma rows=64 waves=4");
}

TEST(EmulatedWgmma, Dense) {
  check("sm_90a", gemm(70, 136, 200), "wgmma rows=32");
  check("sm_90a", gemm(45, 131, 133, "f16").with(Placing::Pitched, {"a", "b"}),
        "wgmma rows=48 unit=8 consumers=1 slices=2 depth=128");
}

TEST(EmulatedWgmma, ManyStepsAndRegisters) {
  check("sm_90a", gemm(150, 24, 448), "wgmma rows=256");
}

TEST(EmulatedWgmma, Experts) {
  const Call call = moe(50, 4, 2, 136, 72);
  check("sm_90a", call, "wgmma rows=16 consumers=1 blocks=2");
  check("sm_90a", call.with(Placing::Broadcast, {"expert"}), "wgmma rows=16 consumers=1 blocks=2");
}

TEST(EmulatedWgmma, Clusters) {
  check("sm_90a", moe(90, 3, 2, 72, 64, "f16"), "wgmma rows=16 cluster=2");
}

// Groups have about 96 rows, and pairs of tiles leave some columns over.
TEST(EmulatedWgmma, ClustersThatTakeColumnsApart) {
  check("sm_90a", moe(230, 4, 2, 200, 136), "wgmma rows=96 unit=8 consumers=1 cluster=2 claim=1");
  check("sm_90a", moe(9, 3, 2, 456, 64), "wgmma rows=96 consumers=1 cluster=2 span=2 spool=32");
  check("sm_90a", gemm(96, 520, 72), "wgmma rows=96 cluster=2");
}

TEST(EmulatedWgmma, ClaimedTiles) {
  check("sm_90a", moe(150, 3, 2, 136, 64), "wgmma rows=16 cluster=2 claim=1");
  check("sm_90a", moe(60, 3, 2, 648, 64), "wgmma rows=48 claim=1");
}

// Each has one tile more than a whole wave, and a k that is long enough for that to matter.
TEST(EmulatedWgmma, BlocksShareTheRowsOfALastWave) {
  const auto on = [](int processors, Call call) {
    call.processors = processors;
    return call;
  };
  check("sm_90a", on(3, gemm(137, 256, 2048)), "wgmma rows=144 unit=8 consumers=1 box=1");
  check("sm_90a", on(3, gemm(9, 256, 2048)), "wgmma rows=144 consumers=1");
  check("sm_90a", on(4, gemm(180, 192, 2048)), "wgmma rows=96 consumers=1 cluster=2");
  check("sm_90a", on(2, moe(70, 3, 2, 2048, 64)), "wgmma rows=96 consumers=1 claim=1");
}

TEST(EmulatedWgmma, SpooledResults) {
  check("sm_90a", moe(90, 3, 2, 328, 136), "wgmma rows=80 unit=8 spool=32 cluster=2 claim=1");
  check("sm_90a", gemm(150, 264, 72), "wgmma rows=144 unit=8 slices=2 spool=32");
}

TEST(EmulatedWgmma, SeveralStripsInATile) {
  check("sm_90a", moe(70, 3, 2, 1096, 128), "wgmma rows=32 consumers=1 span=8 claim=1");
  check("sm_90a", gemm(40, 1000, 200), "wgmma rows=32 spool=32 span=8");
}

TEST(EmulatedWgmma, ScannedExperts) {
  check("sm_90a", moe(21, 3, 3, 136, 72), "wgmma rows=16 scan=1");
}

TEST(EmulatedWgmma, OwnEpilogue) { check("sm_90a", adapter(70, 5, 70, 72), "wgmma rows=32"); }

TEST(EmulatedMfma, Dense) {
  check("gfx942", gemm(140, 136, 200), "mfma rows=128 row_waves=2 slices=4");
  check("gfx90a", gemm(5, 33, 301, "f16").with(Placing::Pitched, {"a", "b", "c"}),
        "mfma waves=2 depth=128 buffers=1");
}

TEST(EmulatedMfma, AnyLayout) { check("gfx942", misaligned_gemm(), "mfma rows=32 waves=2"); }

TEST(EmulatedMfma, Experts) {
  check("gfx942", moe(90, 3, 2, 200, 48), "mfma rows=32 waves=4 row_waves=2 buffers=1");
  check("gfx90a", moe(25, 4, 3, 40, 1, "f16"), "mfma waves=2 scan=1");
}

TEST(EmulatedMfma, OwnEpilogue) { check("gfx90a", adapter(150, 70, 21, 24), "mfma waves=2"); }

TEST(EmulatedMfma, SumsThatUnderflow) {
  Call call = gemm(16, 16, 64);
  call.options.exponent = -80;
  check("gfx942", call, "mfma waves=1");
}

TEST(EmulatedDot, SpecialFloats) {
  Call call = gemm(24, 24, 16);
  call.options.special_floats = true;
  check("sm_80", call, "mma");
  check("sm_90a", call, "wgmma rows=32");
  check("gfx90a", call, "mfma");
}

// Products that are written otherwise than as a[m, k] by b[n, k].
void check_form(std::string_view target, std::string_view result, std::string_view body) {
  SCOPED_TRACE(body);
  const std::string text = fmt::format(
      R"(kernel form<F>(a: F[dyn M, 48], b: F[N, 48], w: F[3, 48, N], square: F[48, 48],
                        id: index[M, 2], inout y: {}) {{ {} }})",
      result, body);
  Call call{text, "M=19 N=24 F=bf16"};
  call.options.index_limit = 3;
  check(target, call, [](auto offered) { return offered.front(); });
}

TEST(EmulatedDot, KeepsTheElementsThatAWhereExcludes) {
  check_form("sm_90a", "f32[M, N]", R"(
    y[m, n] = y[m, n] + dot(k: a[m, k], b[n, k]) where n <= m and id[m, 0] > 0)");
}

TEST(EmulatedDot, KeepsTheRowsThatAWhereExcludes) {
  check_form("sm_80", "f32[M, N]", R"(
    y[m, n] = y[m, n] + dot(k: a[m, k], b[n, k]) where id[m, 0] > 0)");
}

TEST(EmulatedDot, OfOneInputByTwoMatricesOfOneTensor) {
  check_form("sm_80", "f32[M, N]", R"(
    y[m, n] = dot(k: a[m, k], w[id[m, 0], k, n]) + dot(k: a[m, k], w[id[m, 1], k, n]))");
  check_form("gfx942", "f32[M, 48]", R"(
    y[m, n] = dot(k: a[m, k], square[n, k]) - dot(k: a[m, k], square[k, n]))");
}

TEST(EmulatedDot, OfTwoInputsByOneMatrix) {
  check_form("sm_90a", "f32[M, N]", R"(
    y[m, n] = dot(k: a[m, k], w[id[m, 0], k, n]) - dot(k: a[M - 1 - m, k], w[id[m, 0], k, n]))");
}

TEST(EmulatedDot, InBlocksOfTerms) {
  check_form("sm_90a", "f32[M, N]", R"(
    y[m, n] = fold(j < 3: b[n, j] * dot(k < 16: a[m, 16*j + k], b[n, 16*j + k])))");
}

// The last index of the stored products is `s`, whose operand has a dyn number of matrices.
TEST(EmulatedDot, InsideASumThatOneOperandVariesWith) {
  check_form("sm_90a", "f32[M, N]", R"(
    y[m, n] = sum(s < 2: dot(k: F(a[m, k] * f32(id[m, s])), b[n, k])))");
}

TEST(EmulatedDot, ThatIsNoMatrixProductIsRefusedWithARemedy) {
  EXPECT_THAT([] { check_form("sm_80", "f32[M]", "y[m] = dot(k: a[m, k], a[M - 1 - m, k])"); },
              ThrowsMessage<Error>(HasSubstr("give it the form dot(k: a[m, k], b[n, k])")));
  EXPECT_THAT(
      [] {
        check_form("sm_80", "f32[M, N]", "y[m, n] = dot(k where k < id[m, 0]: a[m, k], b[n, k])");
      },
      ThrowsMessage<Error>(HasSubstr("out of the dot's `where`")));
}

TEST(EmulatedDot, BatchedWithATransposedIntegerResult) {
  check_form("sm_80", "i8[3, N, M]", R"(
    y[i, n, m] = i8(20 * dot(k: a[m, k], w[i, k, n])))");
}

// --gtest_random_seed=N draws other cases.
TEST(EmulatedDot, RandomCallsUnderOfferedSchedules) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
  const auto size = [&] { return random() % 4 == 0 ? up_to(150) : 8 * up_to(20); };
  for (const char* target :
       {"sm_80", "sm_86", "sm_89", "sm_90a", "sm_90a", "sm_100", "sm_120", "gfx90a", "gfx942"}) {
    const char* dtype = random() % 2 == 0 ? "f16" : "bf16";
    const std::array calls{gemm(up_to(150), size(), size(), dtype),
                           moe(up_to(2 << up_to(6)), up_to(8), up_to(3), size(), size(), dtype),
                           adapter(up_to(100), up_to(8), size(), size(), dtype)};
    Call call = calls[random() % calls.size()];
    call.options.seed = random();
    scatter_layouts(call, {"a", "b", "c", "x", "w", "w13", "w2", "y", "expert"}, random);
    check(target, call, [&](auto offered) { return offered[random() % offered.size()]; });
  }
}

TEST(EmulatedDot, TakesDenseRowsByTheCopyEngine) {
  for (const char* schedule :
       {"wgmma box=1 rows=48 depth=128 span=2", "wgmma box=1 rows=16 cluster=2"}) {
    check("sm_90a", {"gemm", "M=70 N=136 K=200 F=bf16"}, schedule);
  }
}

}  // namespace
}  // namespace isobit::testing::dots
