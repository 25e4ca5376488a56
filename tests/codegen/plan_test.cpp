// Plans have the stages that they should, keep the promises of plan.h, and change no bit.
#include "codegen/plan.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <random>

#include "support/float16.h"
#include "templates/templates.h"
#include "tests/common/host_tensors.h"

namespace isobit::codegen {
namespace {

using language::NodeId;
using language::Op;
using language::Program;
using language::Store;
using testing::HostTensors;

const Bindings kBindings{.sizes = {{"H", 24}, {"N", 6}}, .dtypes = {{"F", DType::BF16}}};
constexpr int kTokens = 5;

// The kernel's body, under a signature with something for every test.
Program kernel(std::string_view outputs, std::string_view body) {
  return testing::program_from(
      fmt::format(R"(kernel k<F>(x: F[dyn T, H], a: F[N, H], b: F[N, H], w13: F[4, 2*N, H],
                                 w2: F[4, H, N], weight: f32[T, 3], expert: index[T, 3],
                                 inout state: F[T, H]) -> ({}) {{
                       {}
                       {}
                     }})",
                  outputs, body,
                  body.find("state[") == std::string_view::npos ? "state[t, h] = x[t, h]" : ""),
      kBindings);
}

std::vector<NodeId> nodes_with(const Program& program, const Store& store, auto wanted) {
  std::vector<NodeId> roots = store.indices;
  roots.insert(roots.end(), {store.condition, store.value});
  std::vector<NodeId> nodes = reachable(program, roots);
  std::erase_if(nodes, [&](NodeId id) { return !wanted(program[id].op); });
  return nodes;
}

void expect_legal(const Program& program, const Stage& stage) {
  for (const Store& store : stage.stores) {
    const auto find = [&](Op op) {
      return nodes_with(program, store, [=](Op other) { return other == op; });
    };
    const std::vector<NodeId> dots = find(Op::Dot);
    EXPECT_THAT(find(Op::Let), ::testing::IsEmpty());
    for (const NodeId load : find(Op::Load)) {
      if (program[load].value == store.tensor) continue;
      EXPECT_EQ(std::ranges::count(stage.stores, program[load].value, &Store::tensor), 0);
    }
    ASSERT_EQ(dots.empty(), stage.kind == Stage::Map);
    if (dots.empty()) continue;
    EXPECT_TRUE(stage.stores.size() == 1 && dots.size() <= 2 && !is_scatter(program, store));
    const size_t folds = find(Op::Fold).size();
    EXPECT_TRUE(folds == 0 || folds == dots.size());
    EXPECT_EQ(nodes_with(program, store, language::is_reduction).size(), dots.size() + folds);
    for (const NodeId dot : dots) {
      EXPECT_EQ(program.free_variables(dot).size(), store.variables.size() + (folds > 0 ? 1 : 0));
      for (const NodeId operand : program[dot].operands) EXPECT_EQ(program[operand].op, Op::Load);
    }
  }
}

Plan checked_plan(const Program& program, MatrixUnit unit) {
  Plan plan = make_plan(program, unit);
  for (const Stage& stage : plan.stages) expect_legal(plan.program, stage);
  HostTensors original(program, {kTokens});
  HostTensors planned(plan.program, {kTokens});
  original.interpret({.unit = unit});
  planned.interpret({.unit = unit});
  for (const Store& store : program.stores) {
    const language::Tensor& tensor = program.tensors[store.tensor];
    EXPECT_TRUE(
        std::ranges::equal(planned.bits(tensor.name), original.bits(tensor.name),
                           [&](uint64_t a, uint64_t b) { return same_value(a, b, tensor.dtype); }))
        << tensor.name << " differs under " << name_of(unit) << ":\n"
        << to_string(plan.program);
  }
  return plan;
}

// "dot act:bf16[T,6] | map y state". Only temporaries show their type.
std::string outline(const Plan& plan) {
  std::string text;
  for (const Stage& stage : plan.stages) {
    text +=
        fmt::format("{}{}", text.empty() ? "" : " | ", stage.kind == Stage::Dot ? "dot" : "map");
    for (const Store& store : stage.stores) {
      const language::Tensor& tensor = plan.program.tensors[store.tensor];
      text += " " + tensor.name;
      if (tensor.role != Role::Temporary) continue;
      std::string shape;
      for (const NodeId extent : tensor.shape) {
        const auto size = plan.program.constant(extent);
        shape += (shape.empty() ? "" : ",") + (size ? std::to_string(*size) : "T");
      }
      text += fmt::format(":{}[{}]", name_of(tensor.dtype), shape);
    }
  }
  return text;
}

std::string stages(std::string_view outputs, std::string_view body) {
  const Program program = kernel(outputs, body);
  checked_plan(program, MatrixUnit::Portable);
  return outline(checked_plan(program, MatrixUnit::Hopper));
}

constexpr std::string_view kMoe = R"(
  let gate[t, s, i] = dot(h: x[t, h], w13[expert[t, s], i, h])
  let up[t, s, i]   = dot(h: x[t, h], w13[expert[t, s], N + i, h])
  let act[t, s, i]  = F(gate[t, s, i] * sigmoid(gate[t, s, i]) * up[t, s, i])
  let part[t, s, h] = F(weight[t, s] * dot(i: act[t, s, i], w2[expert[t, s], h, i]))
  y[t, h] = F(sum(s where 0 <= expert[t, s] and expert[t, s] < 4: part[t, s, h])))";

TEST(Plan, AProductWritesAnInoutItselfIfItsWhereDropsWholeRows) {
  const std::string store = "state[t, h] = F(dot(i < N: x[t, i], w2[0, h, i])) where ";
  EXPECT_EQ(stages("", store + "weight[t, 0] > 0.0"), "dot state");
  for (const char* condition : {"x[t, h] > 0.0", "sum(s: weight[t, s]) > 0.0"}) {
    EXPECT_THAT(stages("", store + condition), ::testing::StartsWith("dot value:"));
  }
}

TEST(Plan, MoeHasThreeStagesOnEveryUnit) {
  const Program moe = kernel("y: F[T, H]", kMoe);
  EXPECT_EQ(outline(checked_plan(moe, MatrixUnit::Hopper)),
            "dot act:bf16[T,3,6] | dot part:bf16[T,3,24] | map y state");
  EXPECT_EQ(outline(checked_plan(moe, MatrixUnit::Portable)),
            "map act:bf16[T,3,6] state | map part:bf16[T,3,24] | map y");
}

TEST(Plan, MoeComputesOnlyTheSlotsThatHaveAnExpert) {
  const Plan plan = make_plan(kernel("y: F[T, H]", kMoe), MatrixUnit::Hopper);
  HostTensors run(plan.program, {2});
  run.set("expert", {0, -1, 3, 4, 2, 2}).interpret({.unit = MatrixUnit::Hopper});
  for (const std::string_view name : {"act", "part"}) {
    const std::vector<uint64_t> bits = run.bits(name);
    for (size_t i = 0; i < bits.size(); ++i) {
      const size_t slot = i / (bits.size() / 6);
      ASSERT_EQ(bits[i] == 0xffff, slot == 1 || slot == 3) << name << " " << i;
    }
  }
  // The weights' rows are plainly in range, so only the expert is tested.
  for (const NodeId load :
       nodes_with(plan.program, plan.stages[0].stores[0], [](Op op) { return op == Op::Load; })) {
    const bool weights = plan.program.tensors[plan.program[load].value].name == "w13";
    EXPECT_EQ(plan.program[load].checked, weights ? 1 : 0);
  }
}

TEST(Plan, Fp8MoeQuantisesInOneStageAndCopiesNoWeights) {
  const auto plan = [](int hidden, int inner) {
    const Program moe = testing::program_from(
        std::string(*templates::kernel_source("moe_fp8")),
        {{{"E", 3}, {"S", 2}, {"H", hidden}, {"I", inner}}, {{"F", DType::BF16}}});
    checked_plan(moe, MatrixUnit::Portable);
    return outline(checked_plan(moe, MatrixUnit::Hopper));
  };
  EXPECT_EQ(plan(256, 128),
            "map x_code:e4m3[T,256] x_scale:f32[T,2] | dot act:bf16[T,2,128] | "
            "map act_code:e4m3[T,2,128] act_scale:f32[T,2,1] | dot part:bf16[T,2,256] | map y");
  EXPECT_EQ(plan(200, 40),
            "map x_code:e4m3[T,200] x_scale:f32[T,2] | dot act:bf16[T,2,40] | "
            "map act_code:e4m3[T,2,40] act_scale:f32[T,2,1] | dot part:bf16[T,2,200] | map y");
}

TEST(Plan, AFoldOfDotsIsOneProductOnlyIfItsBlocksCoverAnAxis) {
  const auto plan = [](std::string_view value) {
    const Program program = testing::program_from(
        fmt::format("kernel k(x: f16[dyn T, 200], w: f16[6, 200], c: f32[4]) -> (y: f32[T, 6]) {{"
                    "  y[t, n] = {} }}",
                    value),
        {});
    checked_plan(program, MatrixUnit::Portable);
    return outline(checked_plan(program, MatrixUnit::Hopper));
  };
  const std::string dot = "dot(k < 128 where 128*b + k < 200: x[t, 128*b + k], w[n, 128*b + k])";
  EXPECT_EQ(plan("fold(b < 2: " + dot + ", c[b])"), "dot y");
  EXPECT_EQ(plan("fold(b < 2: " + dot + " * c[b] * c[3])"), "dot y");
  EXPECT_EQ(plan("fold(b < 2: " + dot + ", c[b] / sum(j: c[j]))"), "map value:f32[] | dot y");
  EXPECT_THAT(plan("fold(b < 3: " + dot + ", c[b])"),
              ::testing::EndsWith("dot value:f32[T,6,3] | map y"));
  EXPECT_THAT(plan("fold(b < 2 where c[b] > 0.0: " + dot + ")"), ::testing::EndsWith("map y"));
  EXPECT_THAT(plan("fold(b < 4: dot(k < 50: x[t, 50*b + k], w[n, 50*b + k]), c[b])"),
              ::testing::EndsWith("dot value:f32[T,6,4] | map y"));
}

TEST(Plan, ABlocksReductionStaysInTheStoresThatUseIt) {
  EXPECT_EQ(stages("y: F[T, H], top: f32[T, 3]", R"(
    let m[t, i] = max(k < 8: x[t, 8*i + k])
    y[t, h] = F(x[t, h] / m[t, h / 8])
    top[t, i] = m[t, i])"),
            "map y top state");
}

TEST(Plan, RowReductionsStayInline) {
  EXPECT_EQ(stages("y: F[T, H], top: f32[T]", R"(
    let m[t] = max(h: x[t, h])
    let z[t] = sum(h: exp(x[t, h] - m[t]))
    y[t, h] = F(exp(x[t, h] - m[t]) / z[t])
    top[t] = f32(m[t]))"),
            "map y top state");
}

TEST(Plan, AReductionThatWouldBeRecomputedIsStored) {
  EXPECT_EQ(stages("y: F[T, H]", "let c[h] = sum(n: a[n, h])\n y[t, h] = F(x[t, h] * c[h])"),
            "map state c:f32[24] | map y");
  EXPECT_EQ(stages("y: i32[T, 3]", "y[t, s] = i32(sum(u: expert[u, s]) + t)"),
            "map state value:i64[3] | map y");
}

TEST(Plan, AReductionThatManyRowsShareIsStored) {
  EXPECT_EQ(stages("y: F[T, H]", "y[t, h] = F(x[t, h] / sum(u: weight[u, 0]))"),
            "map state value:f32[] | map y");
}

TEST(Plan, TheBlocksOfAFoldAreStoredSoThatTheyRunInParallel) {
  const std::string block = "let block[t, i] = sum(j < 8: x[t, 8*i + j])\n";
  EXPECT_EQ(stages("y: f32[T]", block + "y[t] = fold(i < 3: block[t, i])"),
            "map state block:f32[T,3] | map y");
  EXPECT_EQ(stages("y: f32[T]", block + "y[t] = sum(i < 3: block[t, i])"), "map y state");
}

TEST(Plan, CostlyScalarsAreStoredIfReductionsWouldRepeatThem) {
  const std::string costly = "let s[t, h] = sigmoid(x[t, h])\n";
  const std::string cheap = "let s[t, h] = x[t, h] + 1\n";
  const std::string top = "y[t, k] = i32(top(k, h: s[t, h]))";
  EXPECT_EQ(stages("y: i32[T, 4]", costly + top), "map state s:f32[T,24] | map y");
  EXPECT_EQ(stages("y: i32[T, 4]", cheap + top), "map y state");
  const std::string fold = "y[t, n] = fold(h: s[t, h], a[n, h])";
  EXPECT_EQ(stages("y: f32[T, N]", costly + fold), "map state s:f32[T,24] | map y");
  EXPECT_EQ(stages("y: f32[T, N]", cheap + fold), "map y state");
}

TEST(Plan, AComputedOperandIsStoredOnceForBothDots) {
  EXPECT_EQ(stages("y: F[T, 3, N]", R"(
    y[t, s, n] = F(dot(h: F(weight[t, s] * x[t, h]), w13[expert[t, s], n, h]) *
                   dot(h: F(weight[t, s] * x[t, h]), w13[expert[t, s], N + n, h])))"),
            "map state value:bf16[T,3,24] | dot y");
}

// Absent experts read zeros, which the `+ 1` turns into weights that count.
TEST(Plan, ComputedWeightsAreStoredForEachExpertAndNotForEachToken) {
  EXPECT_EQ(stages("y: F[T, 3, H]", R"(
    let scaled[e, h, n] = F(w2[e, h, n] * w13[e, n, 0] + 1)
    y[t, s, h] = F(dot(n < N: x[t, n], scaled[expert[t, s], h, n])))"),
            "map state value:bf16[5,24,6] | dot y");
}

TEST(Plan, AnOperandThatDoesNotStepEvenlyIsCopied) {
  EXPECT_EQ(stages("y: F[T, N]", "y[t, n] = F(dot(h < H: x[t, H - 1 - h], a[n, h / 2]))"),
            "map state value:bf16[6,24] | dot y");
  EXPECT_EQ(stages("y: F[T, N]", "y[t, n] = F(dot(s < 3: x[t, expert[t, s]], a[n, 2 * s]))"),
            "map state value:bf16[T,3] | dot y");
}

TEST(Plan, ANormIsFusedIntoTheOperandThatItScales) {
  EXPECT_EQ(stages("y: F[T, N]", R"(
    let r[t] = sqrt(sum(h: x[t, h] * x[t, h]))
    let normed[t, h] = F(x[t, h] / r[t])
    y[t, n] = F(dot(h: normed[t, h], a[n, h])))"),
            "map state normed:bf16[T,24] | dot y");
}

TEST(Plan, AnEpilogueReadsOtherReductionsFromMemory) {
  EXPECT_EQ(stages("y: F[T, N]", "y[t, n] = F(dot(h: x[t, h], a[n, h]) / max(h: x[t, h]))"),
            "map state value:f32[T] | dot y");
}

TEST(Plan, DotsThatCannotPairAreSplitAtTheirNarrowestCast) {
  EXPECT_EQ(
      stages("y: F[T, N]", "y[t, n] = F(F(dot(h: x[t, h], a[n, h])) + dot(h: x[t, h], b[n, h]))"),
      "dot value:bf16[T,6] | dot y | map state");
}

TEST(Plan, ADotIsNeverComputedTwice) {
  EXPECT_EQ(stages("y: F[T, N]", R"(
    let score[t, n] = dot(h: x[t, h], a[n, h]) * 0.25
    let p[t, n] = exp(score[t, n] - max(j < N: score[t, j]))
    y[t, n] = F(p[t, n]))"),
            "dot score:f32[T,6] | map y state");
}

TEST(Plan, InterleavedHalvesOfOneLetShareAStage) {
  EXPECT_EQ(stages("y: F[T, 3, N]", R"(
    let both[t, s, j] = dot(h: x[t, h], w13[expert[t, s], j, h])
    y[t, s, n] = F(both[t, s, 2 * n] * both[t, s, 2 * n + 1]))"),
            "dot y | map state");
}

TEST(Plan, AScatterReadsItsDotFromMemory) {
  EXPECT_EQ(stages("y: F[T, H]", R"(
    y[t, h] = x[t, h]
    state[expert[t, 0], h] = F(dot(n: a[n, h], b[n, h]) + f32(t)))"),
            "dot value:f32[24] | map y state");
}

TEST(Plan, ATemporaryReadsAnInoutBeforeItIsUpdated) {
  EXPECT_EQ(stages("y: F[T, H]", R"(
    y[t, h] = x[t, h]
    state[t, h] = F(dot(n: F(state[t, h] * a[n, h]), b[n, h]) + state[t, h]))"),
            "map y value:bf16[T,24,6] | dot state");
}

TEST(Plan, ALoadThatLosesItsGuardIsChecked) {
  const Plan plan =
      checked_plan(kernel("y: F[T, H]", "y[t, h] = F(if t < h then sum(n: a[n, h - 1]) else 0)"),
                   MatrixUnit::Hopper);
  ASSERT_EQ(outline(plan), "map state value:f32[24] | map y");
  const auto loads =
      nodes_with(plan.program, plan.stages[0].stores[1], [](Op op) { return op == Op::Load; });
  ASSERT_EQ(loads.size(), 1);
  EXPECT_EQ(plan.program[loads[0]].checked, 0b10);
}

// Random chains of lets over [T, H], with guards, reductions and dots in every position.
class RandomKernel {
 public:
  explicit RandomKernel(unsigned seed) : random_(seed) {}

  std::string body() {
    std::string text;
    for (; lets_ < 3; ++lets_) {
      text += fmt::format("let v{}[t, h] = {}(x[t, h] + {})\n", lets_, pick(2) ? "F" : "",
                          value("t", "h", 2));
    }
    text += fmt::format("y[t, h] = F({})\n", value("t", "h", 2));
    return text + fmt::format("state[t, h] = F(state[t, h] + {})", value("t", "h", 2));
  }

 private:
  int pick(int choices) { return static_cast<int>(random_() % choices); }

  std::string value(const std::string& row, const std::string& column, int depth) {
    if (depth == 0 || pick(5) == 0) {
      if (lets_ == 0 || pick(4) == 0) return fmt::format("x[{}, {}]", row, column);
      return fmt::format("v{}[{}, {}]", pick(lets_), row, column);
    }
    const std::string k = fmt::format("k{}", names_++);
    const std::string guard = fmt::format("expert[{}, {}] > 1", row, pick(3));
    const int form = pick(8);
    const std::string first =
        value(form == 6 ? k : row, form < 2 || form == 6 ? column : k, --depth);
    // clang-format off
    switch (form) {
      case 0: return fmt::format("({} * {})", first, value(row, column, depth));
      case 1: return fmt::format("(if {} then {} + 0 else 1 - {})", guard, first,
                                 value(row, column, depth));
      case 2: return fmt::format("sum({} < H where {}: {})", k, guard, first);
      case 3: return fmt::format("max({} < H: {})", k, first);
      case 4: return fmt::format("dot({0} < H: F({1}), a[{2} % N, {0}])", k, first, column);
      case 5: return fmt::format("dot({0} < H: F({1}), b[{2} % N, {0}])", k, first, pick(2) ? column : row);
      case 7: return fmt::format("dot({0} < H: F({1}), F(w13[expert[{2}, 0], {3} % N, {0}] + 1))",
                                 k, first, row, column);
      default: return fmt::format("fold({0} < T where {0} <= {1}: {2})", k, row, first);
    }
    // clang-format on
  }

  std::mt19937 random_;
  int lets_ = 0;
  int names_ = 0;
};

TEST(Plan, RandomKernelsKeepTheirBits) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    const std::string body = RandomKernel(seed).body();
    SCOPED_TRACE(body);
    checked_plan(kernel("y: F[T, H]", body),
                 seed % 4 == 0 ? MatrixUnit::Portable : MatrixUnit::Hopper);
  }
}

}  // namespace
}  // namespace isobit::codegen
