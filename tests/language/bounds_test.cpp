// What the bounds prover accepts and refuses, and the extents that it gives to lets.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <random>

#include "tests/language/errors.h"

namespace isobit::language {
namespace {

using testing::compile_error;
using ::testing::HasSubstr;
using testing::program_from;

// N and L are dyn. `value` is computed for each i < N and d < 96.
std::string kernel_with(std::string_view value, std::string_view lets = "") {
  return fmt::format(
      "kernel k(x: f32[dyn N], fixed: f32[96], heads: f32[12], blocks: f32[(N + 127) / 128],\n"
      "         mask: f32[dyn L + 1], cache: f32[L], pairs: f32[2*N], row: index[N],\n"
      "         longer: f32[dyn P]) -> (y: f32[N, 96]) requires P >= N + 2 {{\n"
      "  {}\n  y[i, d] = {}\n}}",
      lets, value);
}

TEST(Bounds, AreProved) {
  for (const char* value : {
           "x[N - 1 - i] + x[0] + x[N - 1] + x[i / 2] + x[i >> 3]",
           "pairs[2*i] + pairs[(i << 1) + 1] + pairs[N + i] + pairs[i ^ 1] + pairs[i | 1]",
           "fixed[(d + 96 / 2) % 96] + fixed[(d - 1) % 96] + fixed[i & 63] + fixed[d ^ 16]",
           "heads[d / 8] + heads[d % 12] + fixed[d / 8 * 8 + 7] + fixed[abs(d - 95)]",
           "x[(i + 1) % N] + x[d % N] + x[i / (L + 1)]",
           "blocks[i / 128]",
           "mask[L] + mask[0] + mask[min(i, L)]",
           "longer[i + 2]",
           "x[max(i - 1, 0)] + x[min(i + 1, N - 1)] + x[clamp(d - 4, 0, N - 1)]",
           "fixed[if d < 48 then d + 48 else d - 48]",
           "if i > 0 then x[i - 1] else 0",
           "if i == 0 then 0 else x[i - 1]",
           "if i != N - 1 then x[i + 1] else 0",
           "if i < 2 or i >= L then 0 else cache[i] + x[i - 2]",
           "if not (i >= L) then cache[i] else 0",
           "if i < L and cache[i] > 0 then cache[i] else 0",
           "if x[i] > 0 and i < L then cache[i] else 0",
           "if i >= L or cache[i] > 0 then 0 else cache[i]",
           "if 0 <= i * i and i * i < L then cache[i * i] else 0",
           "if false then x[N] else 0",
           "sum(k < L + 1: if k == L then x[i] else cache[k])",
           "sum(k < N where k <= i: x[i - k])",
           "fold(b: blocks[b] * sum(k < 128 where b*128 + k < N: x[b*128 + k]))",
           "sum(k < 128 where i / 128 * 128 + k < N: x[i / 128 * 128 + k])",
           "sum(k < 32: fixed[d / 32 * 32 + k] + heads[(d / 32 * 32 + k) / 8])",
           "blocks[i / 2 / 64] + fixed[d % 32 + d / 32 * 32] + fixed[d % 8 * 12 + d / 8]",
           "dot(k < 128 where k < L: cache[k], cache[k])",
           "cache[row[i]] + cache[row[i] + d] + cache[i64(x[i])]",
       }) {
    EXPECT_EQ(compile_error(kernel_with(value)), "") << value;
  }
}

TEST(Bounds, AreRefused) {
  for (const char* value : {
           "x[1]",
           "cache[0]",
           "cache[i]",
           "cache[i % L]",
           "mask[L + 1]",
           "longer[i + 3]",
           "pairs[2*i + 2]",
           "x[i ^ 1]",
           "fixed[d ^ 32]",
           "heads[d / 7]",
           "blocks[i / 127]",
           "fixed[d % -96]",
           "fixed[if d <= 48 then d + 48 else d - 48]",
           "if i <= L then cache[i] else 0",
           "if i < L then 0 else cache[i]",
           "if i < L or x[i] > 0 then cache[i] else 0",
           "if i < L and x[i] > 0 then 0 else x[i - L]",
           "if cache[i] > 0 and i < L then 1 else 0",
           "if (i < L) & (cache[i] > 0) then 1 else 0",
           "(if i < L then cache[i] else 0) + cache[i]",
           "sum(k < 128 where cache[k] > 0: 1.0)",
           "fold(b: blocks[b] * sum(k < 128: x[b*128 + k]))",
           "cache[row[i + 1]]",
           // The product wraps to 0 at d = 4, so the guard says nothing about d.
           "if d * (1 << 62) < 1 then heads[d] else 0",
       }) {
    EXPECT_THAT(compile_error(kernel_with(value)), HasSubstr("the index on axis")) << value;
  }
}

TEST(Bounds, FollowEachUseOfALet) {
  const char* lets = "let before[j] = x[j - 1] let twice[j] = before[j] * 2 let next[j] = j + 1";
  EXPECT_EQ(compile_error(kernel_with("if i > 0 then twice[i] else twice[next[i]]", lets)), "");
  EXPECT_THAT(compile_error(kernel_with("twice[next[i]] + twice[i]", lets)),
              HasSubstr("may be negative"));
}

// With N = 1000, L = 30 and P = 2000; -1 if it has none.
int64_t extent_of_parameter(std::string_view value) {
  const Program program =
      program_from(kernel_with(value, "let a[j] = x[j % N] let b[j] = a[j + 1]"));
  const auto extent = program.variables[program.lets[0].parameters[0]].extent;
  return extent ? program.evaluate(*extent, std::vector<int64_t>{1000, 30, 2000}) : -1;
}

TEST(LetExtents, AreTight) {
  const std::pair<const char*, int64_t> cases[] = {
      {"a[i]", 1000},
      {"a[d]", 96},
      {"a[7]", 8},
      {"a[d / 8]", 12},
      {"a[i / 128]", 8},
      {"a[2*i + 1]", 2000},
      {"a[(d + 48) % 96]", 96},
      {"a[N - 1 - i]", 1000},
      {"a[d] + a[96 + d]", 192},
      {"a[d] + a[i]", 1000},
      {"b[d]", 97},
      {"if i < L then a[i] else 0", 30},
      {"if i > L then 0 else a[i]", 31},
      {"if i > 0 then a[i - 1] else 0", 999},
      {"if d < L then a[d] else 0", 96},
      {"sum(c < (N + 127) / 128: sum(k < 128 where c*128 + k < N: a[c*128 + k]))", 1000},
      {"a[i - 1]", -1},
      {"a[row[i]]", -1},
      {"0", -1},
  };
  for (const auto& [value, extent] : cases) EXPECT_EQ(extent_of_parameter(value), extent) << value;
}

TEST(LetExtents, AreNeverNegative) {
  const Program program = program_from(kernel_with("a[2*i]", "let a[j] = pairs[j]"));
  const NodeId extent = program.variables[program.lets[0].parameters[0]].extent.value();
  EXPECT_EQ(program.evaluate(extent, std::vector<int64_t>{0, 0, 2}), 0);
}

class RandomText {
 public:
  std::string index(int depth) {
    if (depth == 0) return pick({"i", "i", "d", "d", "N", "1", "2", "3", "5"});
    const std::string a = index(depth - 1);
    const std::string b = index(static_cast<int>(random_() % depth));
    const std::string form =
        pick({"({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} / {1})", "({0} % {1})",
              "({0} & {1})", "({0} ^ {1})", "({0} | {1})", "({0} >> {1})", "({0} << {1})",
              "min({0}, {1})", "max({0}, {1})", "abs({0} - {1})", "(-{0})",
              "({0} * 0x4000000000000000)", "(if {2} then {0} else {1})"});
    return fmt::format(fmt::runtime(form), a, b, form.starts_with("(if") ? guard(depth - 1) : "");
  }

  std::string guard(int depth) {
    const bool compares = depth == 0 || random_() % 2 == 0;
    const std::string a = compares ? index(depth) : guard(depth - 1);
    const std::string symbol =
        compares ? pick({"<", "<=", ">", "==", "!="}) : pick({"and", "or", "and not", "or not"});
    return fmt::format("({} {} {})", a, symbol, compares ? index(0) : guard(depth - 1));
  }

 private:
  std::string pick(std::initializer_list<const char*> options) {
    return options.begin()[random_() % options.size()];
  }

  std::mt19937 random_{1};
};

// The interpreter computes every index that the prover accepted, for several N.
TEST(Bounds, NothingAcceptedIsOutOfRange) {
  RandomText random;
  int accepted = 0;
  constexpr int kRounds = 2500;
  for (int round = 0; round < kRounds; ++round) {
    const std::string index = random.index(1 + round % 3);
    const std::string guard = random.guard(round % 3);
    const std::string text = fmt::format(
        "kernel k(x: f32[dyn N + 3]) -> (y: f32[N, 6], at: i64[N, 6]) {{ let a[j] = x[j]\n"
        "  y[i, d] = if {0} then a[{1}] else 0\n  at[i, d] = if {0} then {1} else -777\n}}",
        guard, index);
    if (!compile_error(text).empty()) continue;
    ++accepted;
    const Program program = program_from(text);
    const auto extent = program.variables[program.lets[0].parameters[0]].extent;
    for (const int64_t n : {1, 2, 3, 7, 20}) {
      const int64_t limit = std::min(n + 3, extent ? program.evaluate(*extent, {&n, 1}) : n + 3);
      for (const double at : testing::HostTensors(program, {n}).interpret().values("at")) {
        ASSERT_TRUE(at == -777 || (at >= 0 && at < limit))
            << at << " with N = " << n << " in " << text;
      }
    }
  }
  EXPECT_GT(accepted, kRounds / 5);
  EXPECT_LT(accepted, kRounds * 4 / 5);
}

}  // namespace
}  // namespace isobit::language
