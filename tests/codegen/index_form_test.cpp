// The analysis of index arithmetic, and that equal indices get equal code however they are spelt.
#include "codegen/plan/index_form.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <bit>
#include <random>

#include "support/environment.h"
#include "support/thread_pool.h"
#include "tests/common/host_tensors.h"
#include "tests/common/trial.h"

namespace isobit::codegen::plan {
namespace {

using fmt::format;
using language::NodeId;
using language::Program;
using testing::program_from;

// Two Ints, of i < 8, j < 100, the dyn size N and the loaded byte n[i].
struct Pair {
  Pair(std::string_view first, std::string_view second)
      : program(program_from(format("kernel k(n: u8[8], d: u8[dyn N]) -> (y: f32[8, 100]) {{"
                                    "  y[i, j] = f32({}) / f32(N + ({}) ^ n[i]) }}",
                                    first, second))) {
    const auto operand = [&](NodeId id, int which) { return program[id].operands[which]; };
    const NodeId quotient = operand(program.stores[0].value, 0);
    a = operand(operand(quotient, 0), 0);
    b = operand(operand(operand(operand(quotient, 1), 0), 0), 1);
  }

  Program program;
  NodeId a = 0;
  NodeId b = 0;
};

TEST(IndexForm, FindsConstantDifferences) {
  const auto between = [](std::string_view a, std::string_view b) {
    const Pair pair(a, b);
    return difference(pair.program, pair.a, pair.b);
  };
  EXPECT_EQ(between("(i << 7) + j + 5", "j + i*128"), 5);
  EXPECT_EQ(between("3 * (n[i] - j) + N", "N - j*3 + (n[i] + 1) * 3"), -3);
  EXPECT_EQ(between("(i << 63) * 2 + j", "-(-j)"), 0);
  EXPECT_EQ(between("i / 2 + 1", "i / 2"), 1);
  EXPECT_EQ(between("i / 2 * 2", "i"), std::nullopt);
}

TEST(IndexForm, FindsAVariablesStep) {
  const auto step_of_j = [](std::string_view index) {
    const Pair pair(index, "1");
    return coefficient_of(pair.program, pair.a, pair.program.stores[0].variables[1]);
  };
  EXPECT_EQ(step_of_j("N - 1 - (j << 2) + i / 2"), -4);
  EXPECT_EQ(step_of_j("i + j - j"), 0);
  EXPECT_EQ(step_of_j("j + j / 2"), std::nullopt);
  EXPECT_EQ(step_of_j("j * N"), std::nullopt);
}

TEST(IndexForm, BoundsWhatCannotWrap) {
  const auto bounds = [](std::string_view index) {
    const Pair pair(index, "1");
    const Interval interval = Intervals(pair.program)[pair.a];
    return format("{}..{}", interval.least, interval.most);
  };
  EXPECT_EQ(bounds("128*i + j"), "0..995");
  EXPECT_EQ(bounds("(50 - j) >> 2"), "-13..12");
  EXPECT_EQ(bounds("min(n[i], 49) + (N & 7)"), "0..56");
  EXPECT_EQ(bounds("j ^ 16"), "0..127");
  EXPECT_EQ(bounds("N * N"), format("{}..{}", INT64_MIN, INT64_MAX));
}

// What a kernel computes is drawn from one seed, and how it is spelt from another.
class Writer {
 public:
  Writer(uint64_t meaning, uint64_t spelling) : meaning_(meaning), spelling_(spelling) {}

  // Its tensors are long enough for any index that it writes.
  std::string map() {
    const std::string first = index({"t", "h", "h", "i64(row[t])"});
    const std::string second = index({"t", "h", "h"});
    const std::string guard = index({"t", "h"});
    return format(
        "kernel k(x: f32[4096], row: u8[6]) -> (y: f32[6, 64]) {{\n"
        "  y[t, h] = x[{}] * (if {} < 40 then x[{}] else 1.0)\n}}",
        first, guard, second);
  }

  std::string reduction() {
    const std::string term = index({"t", "k", "k"});
    const std::string member = sum({{16, "b"}, {1, "k"}}, 0);
    const std::string block = quotient("h", 16);
    return format(
        "kernel k(x: f32[4096], z: f32[6, 64]) -> (y: f32[6, 64]) {{\n"
        "  let peak[t, b] = max(k < 16: z[t, {}])\n"
        "  y[t, h] = z[t, h] / peak[t, {}] + sum(k < 64: x[{}])\n}}",
        member, block, term);
  }

  // A linear layer on block-scaled weights, whose last block may be short.
  std::string fold_of_dots() {
    const int depth = meaning_() % 2 == 0 ? 384 : 320;
    const int skipped = static_cast<int>(meaning_() % 3) * 128;
    std::vector<std::string> k(5);
    for (std::string& each : k) each = sum({{128, "b"}, {1, "k"}}, 0);
    const std::string row = sum({{1, "n"}}, skipped);
    const std::string row_block = quotient(sum({{1, "n"}}, skipped), 128);
    const std::string block = quotient("h", 128);
    return format(
        "kernel k(x: bf16[dyn T, {0}], w: e4m3[512, {0}], s: f32[4, 3]) -> (y: bf16[T, 256]) {{\n"
        "  let scale[t, b] = max(k < 128 where {1} < {0}: abs(x[t, {2}])) / 448.0\n"
        "  let code[t, h] = e4m3(x[t, h] / scale[t, {8}])\n"
        "  y[t, n] = bf16(fold(b < 3: dot(k < 128 where {3} < {0}: code[t, {4}], w[{6}, {5}]),\n"
        "                      scale[t, b] * s[{7}, b]))\n}}",
        depth, k[0], k[1], k[2], k[3], k[4], row, row_block, block);
  }

 private:
  struct Term {
    int coefficient;
    std::string atom;
  };

  int choose(int ways) { return static_cast<int>(spelling_() % ways); }

  std::string multiple(int factor, const std::string& atom) {
    const int way = choose(5);
    if (way == 0 && factor > 1) return format("({} + {})", multiple(factor - 1, atom), atom);
    if (way == 1 && factor % 2 == 0) return format("(2 * {})", multiple(factor / 2, atom));
    if (way == 2 && std::has_single_bit<unsigned>(factor)) {
      return format("({} << {})", atom, std::countr_zero<unsigned>(factor));
    }
    return choose(2) == 0 ? format("({} * {})", factor, atom) : format("({} * {})", atom, factor);
  }

  std::string quotient(const std::string& dividend, unsigned power) {
    return choose(2) == 0 ? format("({} / {})", dividend, power)
                          : format("({} >> {})", dividend, std::countr_zero(power));
  }

  std::string remainder(const std::string& dividend, int power) {
    return choose(2) == 0 ? format("({} % {})", dividend, power)
                          : format("({} & {})", dividend, power - 1);
  }

  // In any order and grouping, with a part of the constant moved into a term.
  std::string sum(const std::vector<Term>& terms, int constant) {
    std::vector<std::string> parts;
    for (const auto& [coefficient, atom] : terms) {
      const int moved = choose(3) / 2;
      parts.push_back(multiple(coefficient, format("({} + {})", atom, moved)));
      constant -= coefficient * moved;
    }
    parts.push_back(format("({})", constant));
    while (parts.size() > 1) {
      std::swap(parts.back(), parts[choose(static_cast<int>(parts.size()))]);
      const std::string taken = parts.back();
      parts.pop_back();
      std::string& other = parts[choose(static_cast<int>(parts.size()))];
      other =
          choose(4) == 0 ? format("({} - -{})", other, taken) : format("({} + {})", other, taken);
    }
    return parts.front();
  }

  std::string index(const std::vector<std::string>& variables) {
    std::vector<Term> terms;
    for (const std::string& variable : variables) {
      const int coefficient = std::array{1, 1, 2, 3, 4, 8}[meaning_() % 6];
      const int power = 2 << meaning_() % 4;
      const uint64_t kind = meaning_() % 4;
      const std::string inner = sum({{1, variable}}, static_cast<int>(meaning_() % 2) * 8);
      terms.push_back({coefficient, kind == 0   ? quotient(inner, power)
                                    : kind == 1 ? remainder(inner, power)
                                                : variable});
    }
    return sum(terms, static_cast<int>(meaning_() % 3) * 4);
  }

  std::mt19937_64 meaning_;
  std::mt19937_64 spelling_;
};

// What goes to LLVM or to NVRTC, for each launch.
std::vector<std::string> code_of(const Program& program, std::string_view target) {
  const Problem problem = make_problem(program, {}, find_target(target));
  const std::vector<int64_t> dyn(program.dyn_sizes.size(), 64);
  std::vector<std::string> code;
  for (const Step& step : lower(problem, default_schedule(problem, dyn)).steps) {
    code.push_back(step.unit.listing(Listing::Mlir) + step.unit.listing(Listing::Source));
  }
  return code;
}

void expect_one_code(std::string (Writer::*write)(), size_t launches) {
  parallel_for(integer_variable("ISOBIT_RANDOM_KERNELS").value_or(12), [&](int64_t seed) {
    const std::string first = (Writer(seed, 2 * seed).*write)();
    const std::string second = (Writer(seed, 2 * seed + 1).*write)();
    SCOPED_TRACE(first + "\n" + second);
    EXPECT_NE(first, second);
    const char* target = seed % 3 == 0 ? "gfx942" : "sm_90a";
    const std::vector<std::string> code = code_of(program_from(first), target);
    EXPECT_EQ(code.size(), launches);
    EXPECT_THAT(code, ::testing::Each(::testing::Not("")));
    EXPECT_TRUE(code == code_of(program_from(second), target));
    const bool is_dyn = first.find("dyn") != std::string::npos;
    EXPECT_TRUE(testing::Trial(first, is_dyn ? "T=3" : "").agrees(runtime::open_device({})));
  });
}

TEST(Spelling, DoesNotChangeAMap) { expect_one_code(&Writer::map, 1); }
TEST(Spelling, DoesNotChangeAReduction) { expect_one_code(&Writer::reduction, 1); }
TEST(Spelling, DoesNotChangeAFoldOfDots) { expect_one_code(&Writer::fold_of_dots, 2); }

TEST(Spelling, KeepsTheValueOfArithmeticThatWrapsOrIsNegative) {
  for (const char* value :
       {"(i - 9) >> 2", "(i - 9) & 7", "(i + 3) << 63", "(i - 4) >> 63",
        "(i << 65) - i * 0x7fffffffffffffff * 4", "(2 * i) * (3 * N) - N * i"}) {
    const std::string kernel =
        format("kernel k(d: u8[dyn N]) -> (y: i64[24]) {{ y[i] = {} }}", value);
    EXPECT_TRUE(testing::Trial(kernel, "N=5").agrees(runtime::open_device({}))) << value;
  }
}

TEST(Spelling, LeavesAScatterOverPartOfAnAxisAScatter) {
  const char* kernel = "kernel k(x: f32[5], inout y: f32[9]) { y[i + 1 - 1] = x[i] }";
  const Plan plan = make_plan(program_from(kernel), MatrixUnit::Portable);
  EXPECT_TRUE(is_scatter(plan.program, plan.stages[0].stores[0]));
  EXPECT_TRUE(testing::Trial(kernel, "").agrees(runtime::open_device({})));
}

}  // namespace
}  // namespace isobit::codegen::plan
