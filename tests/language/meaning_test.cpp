// What the language's constructs compute, and the core IR's own operations.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/common/host_tensors.h"

namespace isobit::language {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::HostTensors;
using ::testing::Not;
using testing::program_from;

constexpr double kInf = INFINITY;

// With x = [1.5, -2, 300, 0.25] and row = [2, -1, 0, 9].
double value_of(std::string_view value, std::string_view lets = "", std::string_view above = "") {
  const std::string text = fmt::format(
      "{} kernel k(x: f16[dyn N], row: index[N], eps: f32) -> (y: f32[])\n"
      "requires N >= 4 {{ {} y = f32({}) }}",
      above, lets, value);
  HostTensors tensors(program_from(text), {4});
  tensors.set("x", {1.5, -2, 300, 0.25}).set("row", {2, -1, 0, 9}).set("eps", {0.5});
  return tensors.interpret().values("y").at(0);
}

TEST(Expressions, HaveTheirStatedValues) {
  const std::pair<const char*, double> cases[] = {
      {"2 + 3 * 4 - 10 - 1", 3},
      {"1 + 1 << 2 | 1 ^ 3 & 6", 11},
      {"-7 / 2", -4},
      {"f32(7 / 2) * 0.5 + 0.5 * (N / 3) + 1 / eps + x[7 / 2]", 4.25},
      {"-7 % 3 + 7 % -3 * 10", -18},
      {"~5 + 0xff + (-8 >> 1)", 245},
      {"1 / N", 0},
      {"1.0 / N + .5 + 1e1 + 25E-2", 11},
      {"1 / sqrt(N)", 0.5},
      {"not 1 > 2 and 2 >= 2 or false", 1},
      {"0.0 / 0.0 != 0.0 / 0.0", 1},
      {"0.0 / 0.0 >= 1", 0},
      {"1 / -0.0", -kInf},
      {"bits(-inf)", 0xff800000},
      {"from_bits(0x40400000)", 3},
      {"eps + eps[]", 1},
      {"2 * if N > 9 then 1 else 2 + 3", 10},
      {"x[0] * (if x[0] > 0 then 2 else 3)", 3},
      {"if N > 9 then x[0] else 0.1", 0.1F},
      {"bf16(1.00390625) + f16(2049)", 2049},
      {"i8(x[2]) + u8(x[1])", 127},
      {"i8(row[3] * 100)", -124},
      {"i32(-1.9) + i32(0.0 / 0.0)", -1},
      {"i16(row[0]) * 0.5", 1},
      {"sum(k: x[k])", 299.75},
      {"fold(k where k != 2: x[k])", -0.25},
      {"sum(k: row[k]) + fold(k < 4: k)", 16},
      {"max(k: x[k]) + min(k: x[k]) + f32(min(k: row[k]))", 297},
      {"max(k < N - 9: 1.0)", -kInf},
      {"min(k where false: x[k])", kInf},
      {"dot(k < 8 where k < 2 and k < N: x[k], x[k])", 6.25},
      {"dot(k: x[k] * 2, 0.5)", 299.75},
      {"sum(k: x[row[k]] * f32(row[k] + 1))", 901.5},
  };
  for (const auto& [text, value] : cases) EXPECT_EQ(value_of(text), value) << text;
}

TEST(Lets, LendTheirRangesAndTakeLoadedIndices) {
  EXPECT_EQ(value_of("sum(k: b[k])", "let a[i] = x[i] + 1 let b[i] = a[i];"), 303.75);
  EXPECT_EQ(value_of("sum(k: a[row[k]])", "let a[i] = x[i] + 1;"), 305.5);
  EXPECT_EQ(value_of("sum(k < half: x[odd[k]])", "let half = N / 2 let odd[i] = 2*i + 1;"), -1.75);
}

TEST(Functions, ShadowThePreludeForTheUserAlone) {
  EXPECT_EQ(value_of("sigmoid(2) + silu(100)", "", "fn sigmoid(x) = 7"), 107);
  EXPECT_EQ(value_of("sqrt(4, 3) + rsqrt(4)", "", "fn sqrt(a, b) = a + b"), 7.5);
  EXPECT_EQ(value_of("f(2)", "", "fn i8(x) = 300 fn log(x) = x fn f(x) = i8(x) + log(x)"), 302);
  EXPECT_EQ(value_of("log + exp(0)", "let log = 3"), 4);
  EXPECT_EQ(value_of("g(eps)", "", "fn f(a, b) = a - b fn g(x) { let y = x * 4 return f(y, x) }"),
            1.5);
}

TEST(Copies, NeverLookInsideAnElement) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    const Program program = program_from(
        "kernel k<F>(x: F[2]) -> (y: F[3]) { y[i] = F(if i < 2 then F(x[i]) else F(0)) }",
        {{}, {{"F", static_cast<DType>(i)}}});
    EXPECT_THAT(to_string(program), Not(HasSubstr("widen"))) << kDTypes[i].name;
    HostTensors tensors(program, {});
    const std::vector<uint64_t> x = tensors.bits("x");
    EXPECT_THAT(tensors.interpret().bits("y"), ElementsAre(x[0], x[1], 0));
  }
}

TEST(Stores, NeedNoCastWhereTheyAreExact) {
  HostTensors tensors(program_from(R"(
    kernel k(h: f16[2], n: u8[2]) -> (a: f32[2], b: i16[2], c: u8[2], d: index[2], e: bf16[2]) {
      a[i] = h[i]  b[i] = n[i]  c[i] = i  d[i] = n[i] * 2  e[i] = 0
    })"),
                      {});
  tensors.set("h", {0.5, -3}).set("n", {255, 1}).interpret();
  EXPECT_THAT(tensors.values("a"), ElementsAre(0.5, -3));
  EXPECT_THAT(tensors.values("b"), ElementsAre(255, 1));
  EXPECT_THAT(tensors.values("c"), ElementsAre(0, 1));
  EXPECT_THAT(tensors.values("d"), ElementsAre(510, 2));
  EXPECT_THAT(tensors.values("e"), ElementsAre(0, 0));
}

TEST(Stores, MayUpdatePartOfAnInout) {
  HostTensors tensors(program_from(R"(
    kernel k(x: f32[2], inout a: f32[4], inout b: f32[4]) {
      let old[i] = a[i]
      a[i] = old[i] * 2 where old[i] > 2
      b[2*j + 1] = x[j]
    })"),
                      {});
  tensors.set("x", {8, 9}).set("a", {1, 2, 3, 4}).set("b", {1, 2, 3, 4}).interpret();
  EXPECT_THAT(tensors.values("a"), ElementsAre(1, 2, 6, 8));
  EXPECT_THAT(tensors.values("b"), ElementsAre(1, 8, 3, 9));
}

TEST(Top, IsAStableSortWithNanLast) {
  constexpr int kCount = 12;
  const Program program = program_from(R"(
    kernel k(x: f32[12], on: u8[12]) -> (few: i32[13], many: i32[40], loaded: i32[],
                                        by_integer: i32[]) {
      let best[j] = top(j, e where on[e] != 0: x[e])
      few[j] = i32(best[j])
      many[j] = i32(top(j, e where on[e] != 0: x[e]))
      loaded = i32(best[on[0]])
      by_integer = i32(top(0, e: on[e]))
    })");
  const std::vector<double> pool{NAN, -NAN, kInf, -kInf, 0.0, -0.0, 1, -1, 2, -2, 1e-45, -1e-45};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<double> x(kCount);
    std::vector<double> on(kCount);
    std::ranges::generate(x, [&] { return pool[random() % pool.size()]; });
    std::ranges::generate(on, [&] { return random() % 4; });
    std::vector<int> order(kCount);
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](int e) { return on[e] == 0; });
    std::ranges::stable_sort(order, [&](int a, int b) {
      return x[a] > x[b] || (std::isnan(x[b]) && !std::isnan(x[a]));
    });
    order.resize(40, -1);

    HostTensors tensors(program, {});
    tensors.set("x", x).set("on", on).interpret();
    ASSERT_EQ(tensors.values("few"), std::vector<double>(order.begin(), order.begin() + 13));
    ASSERT_EQ(tensors.values("many"), std::vector<double>(order.begin(), order.end()));
    ASSERT_THAT(tensors.values("loaded"), ElementsAre(order[static_cast<int>(on[0])]));
    ASSERT_THAT(tensors.values("by_integer"),
                ElementsAre(std::ranges::max_element(on) - on.begin()));
  }
}

TEST(Top, TakesOnePassForEachOfAFewPlaces) {
  const std::string text =
      to_string(program_from("kernel k(x: f32[150000]) -> (y: i64[]) { y = top(1, e: x[e]) }"));
  EXPECT_THAT(text, HasSubstr("max_of($2"));
  EXPECT_THAT(text, Not(HasSubstr("max_of($3")));
  EXPECT_THAT(text, Not(HasSubstr("sum(")));
}

TEST(Ir, FoldsIntegersAndSharesEqualNodes) {
  Program program;
  const NodeId i = program.variable(program.add_variable({"i"}));
  const NodeId one = program.integer(1);
  EXPECT_EQ(program.apply(Op::Add, {i, one}), program.apply(Op::Add, {i, one}));
  EXPECT_EQ(program.apply(Op::Mul, {one, i}), i);
  EXPECT_EQ(program.constant(program.apply(Op::Sub, {i, i})), 0);
  const NodeId least = program.integer(INT64_MIN);
  EXPECT_EQ(program.apply(Op::Div, {least, program.integer(-1)}), least);
  // x - x isn't zero if x is infinite.
  const NodeId x = program.apply(Op::ToFloat, {i});
  EXPECT_EQ(program[program.apply(Op::Sub, {x, x})].op, Op::Sub);
}

TEST(Ir, SubstitutionRenamesOnlyTheReductionsThatChange) {
  Program program = program_from(
      "kernel k(x: f32[4, 4]) -> (y: f32[4]) { y[i] = sum(a: x[i, a]) + sum(b: x[0, b]) }");
  const Store store = program.stores[0];
  const NodeId root = substitute(program, store.value, {{store.variables[0], program.integer(2)}});
  const auto sums = [&](NodeId stored) { return program[program[stored].operands[0]].operands; };
  EXPECT_TRUE(program.free_variables(root).empty());
  EXPECT_NE(program[sums(root)[0]].value, program[sums(store.value)[0]].value);
  EXPECT_EQ(sums(root)[1], sums(store.value)[1]);
}

TEST(Ir, EqualStoresPrintAlikeInAnyProgram) {
  const Program alone = program_from("kernel a(x: f32[4]) -> (y: f32[]) { y = sum(k: x[k]) }");
  const Program second = program_from(
      "kernel b(w: u8[9], x: f32[4]) -> (z: u8[9], y: f32[]) { z[i] = w[8 - i] y = sum(n: x[n]) }");
  EXPECT_EQ(to_string(alone, alone.stores), to_string(second, {&second.stores[1], 1}));
  EXPECT_EQ(
      to_string(alone, alone.stores),
      "output y: f32[]\nvar $0 < 4\ninput x: f32[4]\n  %0: f32 = x[$0]\n  %1: float = widen(%0)\n"
      "  %2: float = sum($0: true, %1)\n  %3: f32 = narrow(%2)\nfor () where true: y[] = %3\n");
}

}  // namespace
}  // namespace isobit::language
