// The interpreter against results worked out by hand, or by plain loops.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cfenv>
#include <cmath>

#include "isobit/error.h"
#include "reference/matrix_unit.h"
#include "reference/operations.h"
#include "support/float16.h"
#include "tests/common/host_tensors.h"

namespace isobit::reference {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::HostTensors;
using testing::program_from;
using ::testing::ThrowsMessage;

HostTensors call(const std::string& text, std::vector<int64_t> dyn = {}) {
  return {program_from(text), std::move(dyn)};
}

// y[i] = `expression` of a[i] and b[i].
HostTensors apply(std::string_view from, std::string_view to, std::string_view expression,
                  const std::vector<double>& a, const std::vector<double>& b) {
  HostTensors tensors =
      call(fmt::format("kernel k(a: {0}[dyn N], b: {0}[N]) -> (y: {1}[N]) {{ y[i] = {1}({2}) }}",
                       from, to, expression),
           {std::ssize(a)});
  tensors.set("a", a).set("b", b).interpret();
  return tensors;
}

// At a loaded index a reduction is remembered by the values that decide it, and by all of them.
TEST(Interpreter, AReductionAtALoadedIndexIsThatOfTheRowItNames) {
  constexpr int kWidth = 1 << 18;
  HostTensors tensors(program_from(R"(
    kernel k(x: f32[3, W], row: index[2], many: index[2, 3000])
        -> (each: f32[2, 3], wide: f32[2, W], narrow: f32[2, 3000]) {
      let peak[r] = max(w: x[r, w])
      let total[s, r] = sum(w: exp(x[r, w] - peak[r]) * f32(s + 1))
      each[s, r] = total[s, r]
      wide[s, w] = total[s, row[s]] + 0.0 * x[0, w]
      narrow[s, m] = total[s, many[s, m] % 3]
    })",
                                   {{{"W", kWidth}}}),
                      {});
  tensors.set("row", {2, 1}).interpret();
  const std::vector<double> each = tensors.values("each");
  const std::vector<double> wide = tensors.values("wide");
  const std::vector<double> many = tensors.values("many");
  const std::vector<double> narrow = tensors.values("narrow");
  EXPECT_NE(each[0], each[1]);
  EXPECT_EQ(std::ranges::count(wide, each[2]), kWidth);
  EXPECT_EQ(std::ranges::count(wide, each[4]), kWidth);
  for (size_t i = 0; i < narrow.size(); ++i) {
    ASSERT_EQ(narrow[i], each[i / 3000 * 3 + (static_cast<int>(many[i]) + 3) % 3]) << i;
  }
}

TEST(Interpreter, IntegerDivisionRoundsDownAndNeverTraps) {
  const std::vector<double> a{7, -7, 7, 7, -0x1p63};
  const std::vector<double> b{2, 2, -2, 0, -1};
  EXPECT_THAT(apply("i64", "i64", "a[i] / b[i]", a, b).values("y"),
              ElementsAre(3, -4, -4, 0, -0x1p63));
  EXPECT_THAT(apply("i64", "i64", "a[i] % b[i]", a, b).values("y"), ElementsAre(1, 1, -1, 0, 0));
}

TEST(Interpreter, IntegersWidenBySignAndNarrowByWrapping) {
  EXPECT_THAT(apply("i8", "i32", "a[i] >> b[i]", {-8, 8}, {1, 65}).values("y"), ElementsAre(-4, 4));
  EXPECT_THAT(apply("u8", "i32", "a[i] + b[i]", {255}, {255}).values("y"), ElementsAre(510));
  EXPECT_THAT(apply("i32", "i8", "a[i] * b[i]", {100}, {2}).values("y"), ElementsAre(-56));
}

TEST(Interpreter, FloatsBecomeIntegersBySaturating) {
  const std::vector<double> a{-1.9, NAN, INFINITY, -1e30};
  EXPECT_THAT(apply("f32", "i64", "a[i]", a, a).bits("y"),
              ElementsAre(UINT64_MAX, 0, INT64_MAX, uint64_t{1} << 63));
}

TEST(Interpreter, MinAndMaxOrderZerosAndKeepNan) {
  const std::vector<double> a{0.0, -0.0, NAN, 1};
  const std::vector<double> b{-0.0, 0.0, 1, NAN};
  EXPECT_THAT(apply("f32", "bf16", "min(a[i], b[i])", a, b).bits("y"),
              ElementsAre(0x8000, 0x8000, 0x7fff, 0x7fff));
  EXPECT_THAT(apply("f32", "bf16", "max(a[i], b[i])", a, b).bits("y"),
              ElementsAre(0, 0, 0x7fff, 0x7fff));
}

TEST(Interpreter, OnlyFmaFuses) {
  const std::vector<double> a{1 + 0x1p-12, 1 + 0x1p-12};
  const std::vector<double> b{-1 - 0x1p-11, 0};
  EXPECT_EQ(apply("f32", "f32", "a[i] * a[i] + b[i]", a, b).values("y")[0], 0);
  EXPECT_EQ(apply("f32", "f32", "fma(a[i], a[i], b[i])", a, b).values("y")[0], 0x1p-24);
}

TEST(Interpreter, IgnoresTheCallersRoundingMode) {
  std::fesetround(FE_UPWARD);
  const HostTensors sum = apply("f32", "f32", "a[i] + b[i]", {1}, {0x1p-30});
  std::fesetround(FE_TONEAREST);
  EXPECT_THAT(sum.values("y"), ElementsAre(1));
}

TEST(Interpreter, ACopyKeepsNanPayloads) {
  HostTensors copy = call("kernel k(x: f16[1]) -> (y: f16[1]) { y[i] = x[i] }");
  store_bits(copy.view("x").data, DType::F16, 0xfc01);
  EXPECT_THAT(copy.interpret().bits("y"), ElementsAre(0xfc01));
}

constexpr const char* kGather =
    "kernel take(row: index[dyn M], x: f32[dyn P]) -> (y: f32[M]) { y[m] = x[row[m]] }";

TEST(Interpreter, ALoadedIndexOutOfRangeReadsZero) {
  HostTensors gather = call(kGather, {4, 2});
  gather.set("row", {1, -1, 2, 0x1p62}).set("x", {5, 6});
  EXPECT_THAT(gather.interpret().values("y"), ElementsAre(6, 0, 0, 0));
  EXPECT_THAT(call(kGather, {1, 0}).set("row", {0}).interpret().values("y"), ElementsAre(0));
}

TEST(Interpreter, FollowsNegativeAndZeroStrides) {
  HostTensors copy = call("kernel k(x: f32[2, 2]) -> (y: f32[2, 2]) { y[r, c] = x[r, c] }");
  TensorView& x = copy.set("x", {1, 2, 3, 4}).view("x");
  x.data = static_cast<float*>(x.data) + 2;
  x.strides = {-2, 0};
  EXPECT_THAT(copy.interpret().values("y"), ElementsAre(3, 3, 1, 1));
}

TEST(Interpreter, TheLastOfAScatterWins) {
  constexpr int kRows = 2 * kMaxLanes;
  HostTensors scatter =
      call("kernel k(row: index[dyn M], inout y: f32[3]) { y[row[m]] = f32(m) }", {kRows});
  std::vector<double> rows(kRows, 2);
  rows[5] = 0;
  rows.back() = 3;
  scatter.set("row", rows).set("y", {10, 20, 30});
  EXPECT_THAT(scatter.interpret().values("y"), ElementsAre(5, 20, kRows - 2));
}

TEST(Interpreter, ComputesOnlyTheSampledRows) {
  HostTensors twice = call("kernel k(inout y: f32[dyn T, 2]) { y[t, c] = f32(y[t, c] * 2) }", {3});
  twice.set("y", {1, 2, 3, 4, 5, 6}).interpret({.rows = {std::vector<int64_t>{2, 0, 2}}});
  EXPECT_THAT(twice.values("y"), ElementsAre(2, 4, 3, 4, 10, 12));
}

// The shapes reach both ways of gathering terms, and rows that don't fit the lanes.
TEST(Interpreter, ReductionsMatchPlainLoops) {
  for (const auto& [rows, width] : {std::pair(1, 0), {3, 2500}, {1500, 5}, {40, 33}}) {
    HostTensors run = call(R"(
      kernel k(x: f32[dyn T, dyn H]) -> (s: f32[T], f: f32[T], m: f32[T]) {
        s[t] = f32(sum(h where x[t, h] < 1: x[t, h]))
        f[t] = f32(fold(h: x[t, h]))
        m[t] = f32(max(h where h % 2 == 1: x[t, h]))
      })",
                           {rows, width});
    const std::vector<double> x = run.interpret().values("x");
    std::vector<double> sums, folds, maxima;
    for (int t = 0; t < rows; ++t) {
      std::vector<float> terms;
      float fold = 0, largest = -INFINITY;
      for (int h = 0; h < width; ++h) {
        const auto term = static_cast<float>(x[t * width + h]);
        terms.push_back(term < 1 ? term : 0);
        fold += term;
        if (h % 2 == 1) largest = std::max(largest, term);
      }
      sums.push_back(tree_sum(terms));
      folds.push_back(fold);
      maxima.push_back(largest);
    }
    EXPECT_EQ(run.values("s"), sums);
    EXPECT_EQ(run.values("f"), folds);
    EXPECT_EQ(run.values("m"), maxima);
  }
}

TEST(Interpreter, ADotIsTheUnitsStepsHoweverItsOperandsAreRead) {
  constexpr int kRows = 21, kDepth = 1100;
  HostTensors run = call(R"(
    kernel k(x: bf16[dyn T, dyn K], w: bf16[T, K], e: index[T])
        -> (direct: f32[T, T], computed: f32[T, T], diagonal: f32[T], routed: f32[T]) {
      direct[t, n] = f32(dot(k: x[t, k], w[n, k]))
      computed[t, n] = f32(dot(k: bf16(w[n, k] * 1), bf16(x[t, k] * 1)))
      diagonal[t] = f32(dot(k: x[t, k], w[t, k]))
      routed[t] = f32(dot(k: x[t, k], w[e[t], k]))
    })",
                         {kRows, kDepth});
  const auto* x = static_cast<const uint16_t*>(run.view("x").data);
  const auto* w = static_cast<const uint16_t*>(run.view("w").data);
  for (const MatrixUnit unit : {MatrixUnit::Hopper, MatrixUnit::Cdna3}) {
    const std::vector<double> direct = run.interpret({.unit = unit}).values("direct");
    EXPECT_EQ(run.values("computed"), direct);
    for (int t = 0; t < kRows; ++t) {
      for (int n = 0; n < kRows; ++n) {
        ASSERT_EQ(direct[t * kRows + n],
                  step(unit, DType::BF16, x + t * kDepth, w + n * kDepth, kDepth, 0));
      }
      const auto expert = static_cast<int>(run.values("e")[t]);
      EXPECT_EQ(run.values("diagonal")[t], direct[t * kRows + t]);
      EXPECT_EQ(run.values("routed")[t], expert < 0 ? 0 : direct[t * kRows + expert]);
    }
  }
}

TEST(CheckIndices, NamesTheArgumentAndThePosition) {
  HostTensors gather = call(kGather, {3, 2});
  EXPECT_NO_THROW(gather.set("row", {1, 0, 1}).interpret({.check_indices = true}));
  EXPECT_THAT([&] { gather.set("row", {1, 0, 7}).interpret({.check_indices = true}); },
              ThrowsMessage<Error>(HasSubstr(
                  "take: index 7, from row[2], is out of range for axis 0 of x, of size 2")));
}

TEST(CheckIndices, ChecksScatters) {
  HostTensors scatter = call("kernel k(row: index[2], inout y: f32[3]) { y[row[m]] = f32(1) }");
  EXPECT_THAT([&] { scatter.set("row", {0, -1}).interpret({.check_indices = true}); },
              ThrowsMessage<Error>(HasSubstr("index -1, from row[1]")));
}

TEST(CheckIndices, SeesThroughLetsAndSparesWhatIsExcluded) {
  HostTensors run = call(R"(
    kernel k(e: index[2, 2], w: f32[3, 4]) -> (y: f32[2]) {
      let total[t, s] = sum(h: w[e[t, s], h])
      y[t] = f32(sum(s where e[t, s] >= 0: total[t, s]))
    })");
  EXPECT_NO_THROW(run.set("e", {0, -1, -5, 2}).interpret({.check_indices = true}));
  EXPECT_THAT([&] { run.set("e", {0, -1, -5, 3}).interpret({.check_indices = true}); },
              ThrowsMessage<Error>(HasSubstr("index 3, from e[1, 1]")));
}

}  // namespace
}  // namespace isobit::reference
