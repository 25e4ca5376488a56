#include "codegen/dot/tiling.h"

#include <algorithm>

#include "support/error.h"
#include "support/hash.h"

namespace isobit::codegen::dot {
namespace {

using language::Op;
using language::Program;

constexpr int kSortThreads = 1024;
constexpr int kSortRunRows = 4096;
constexpr int kSortSharers = 4;
// Templates count rows, columns and tiles in 32 bits, with room to round up.
constexpr int64_t kMaxCount = (int64_t{1} << 31) - (1 << 20);

NodeId divide_up(Program& program, NodeId extent, int64_t divisor) {
  const NodeId raised = program.apply(Op::Add, {extent, program.integer(divisor - 1)});
  return program.apply(Op::Div, {raised, program.integer(divisor)});
}

// The tensors of one sort, which follow each other in the program.
struct SortTensors {
  TensorId order;
  TensorId starts = order + 1;
  TensorId counts = order + 2;
};

void add_sort_step(const Gemm& gemm, SortTensors tensors, bool count_only, NodeId runs,
                   Executable& executable) {
  StageSource stage(gemm);
  stage.add_groups();
  stage.add_scratch("order", tensors.order);
  stage.add_scratch("starts", tensors.starts);
  stage.add_scratch("counts", tensors.counts);
  TemplateLaunch launch{
      .name = "sort", .threads = kSortThreads, .shared_bytes = 2 * 4 * gemm.buckets(), .parts = {}};
  const int sharers = count_only ? 1 : kSortSharers;
  launch.constant("kRunRows", kSortRunRows);
  launch.constant("kSharers", sharers);
  launch.constant("kStages", static_cast<int>(gemm.problem.plan.stages.size()));
  launch.flag("kCountOnly", count_only);
  executable.steps.emplace_back(make_step(gemm, launch, stage)).blocks =
      executable.program.apply(Op::Mul, {runs, executable.program.integer(sharers)});
}

// Stages whose rows fall into the same groups share one sort, unless a stage in between could have
// changed what decides the groups.
std::string sort_name(const Gemm& gemm) {
  StageSource groups(gemm);
  groups.add_groups();
  const bool is_fixed = std::ranges::all_of(groups.arguments().fields(), [&](const auto& field) {
    return field.argument.kind != Argument::Pointer ||
           gemm.program.tensors[field.argument.index].role != Role::InOut;
  });
  const std::string key = groups.text() + (is_fixed ? "" : std::to_string(gemm.stage));
  return "sort " + hash_bytes(key).substr(0, 16);
}

SortTensors sort_rows(const Gemm& gemm, Executable& executable) {
  Program& program = executable.program;
  const std::string name = sort_name(gemm);
  const auto found = std::ranges::find(program.tensors, name, &language::Tensor::name);
  const SortTensors tensors{static_cast<TensorId>(found - program.tensors.begin())};
  if (found != program.tensors.end()) return tensors;

  const NodeId rows = gemm.rows(program);
  const NodeId runs = divide_up(program, rows, kSortRunRows);
  const NodeId is_one = program.apply(Op::LessEqual, {runs, program.integer(1)});
  const NodeId counting = program.apply(Op::Select, {is_one, program.integer(0), runs});
  const NodeId counts = program.apply(Op::Mul, {counting, program.integer(gemm.buckets())});
  const NodeId starts = program.integer(gemm.buckets() + 1 + std::ssize(gemm.problem.plan.stages));
  program.tensors.push_back({name, DType::I32, {rows}, Role::Temporary});
  program.tensors.push_back({name + " starts", DType::I32, {starts}, Role::Temporary});
  program.tensors.push_back({name + " counts", DType::I32, {counts}, Role::Temporary});
  add_sort_step(gemm, tensors, true, counting, executable);
  add_sort_step(gemm, tensors, false, runs, executable);
  // A sort goes ahead of a step that only prepares the inputs, so that the product can overlap
  // that. But one that releases first would let the product overlap the sort too.
  std::vector<Step>& steps = executable.steps;
  if (gemm.may_start_early() && !steps.end()[-3].releases_first &&
      gemm.problem.plan.stages[steps.end()[-3].stage].kind == Stage::Map) {
    std::rotate(steps.end() - 3, steps.end() - 2, steps.end());
  }
  return tensors;
}

void require_countable(NodeId extent, std::string_view what, Program& program) {
  const NodeId fits = program.apply(Op::LessEqual, {extent, program.integer(kMaxCount)});
  if (program.constant(fits) == 1) return;
  program.requirements.push_back({fits, fmt::format("a dot has at most {} {}", kMaxCount, what)});
}

}  // namespace

void prepare_tiles(const Gemm& gemm, const Tiling& tiling, StageSource& stage,
                   TemplateLaunch& launch, Executable& executable) {
  Program& program = executable.program;
  require_countable(gemm.rows(program), "rows", program);
  require_countable(gemm.columns, "columns", program);
  require_countable(gemm.depth, "terms", program);
  require_countable(most_tiles(gemm, tiling, program), "tiles", program);

  stage.add_groups();
  stage.add_product();
  std::string_view grouping = "Sorted";
  if (gemm.is_dense() || tiling.scan) {
    grouping = gemm.is_dense() ? "Dense" : "Scan";
    stage.add_method("int start(int group)", "group == 0 ? 0 : rows()");
    stage.add_method("int row_at(int position)", "position");
    stage.add_method("int* claims()", "nullptr");
  } else {
    const SortTensors sorted = sort_rows(gemm, executable);
    stage.add_scratch("order", sorted.order);
    stage.add_scratch("starts", sorted.starts);
    stage.add_method("int start(int group)", "starts()[group]");
    stage.add_method("int row_at(int position)", "order()[position]");
    stage.add_method("int* claims()", fmt::format("starts() + kBuckets + {}", 1 + gemm.stage));
  }

  launch.constants +=
      fmt::format("constexpr Grouping kGrouping = Grouping::{};\nconstexpr Format kFormat = {};\n",
                  grouping, format_name(gemm.dtype));
  launch.constant("kDots", gemm.dot_count());
  launch.constant("kRows", tiling.rows);
  launch.constant("kRowUnit", tiling.row_unit);
  launch.constant("kApartRows", tiling.apart_rows);
  launch.constant("kColumns", tiling.columns);
  launch.constant("kDepth", tiling.depth);
  launch.flag("kWholeSteps", program.constant(gemm.depth).value_or(1) % tiling.depth == 0);
  launch.flag("kEarly", gemm.problem.target.overlaps_launches() && gemm.may_start_early() &&
                            executable.steps.back().stage != gemm.stage);
}

NodeId most_tiles(const Gemm& gemm, const Tiling& tiling, Program& program) {
  const NodeId rows = gemm.rows(program);
  NodeId down = divide_up(program, rows, tiling.rows);
  if (!gemm.is_dense()) {
    const NodeId with_partial = program.apply(Op::Add, {down, program.integer(gemm.buckets())});
    down = tiling.scan ? rows : program.apply(Op::Min, {with_partial, rows});
  }
  return program.apply(Op::Mul, {down, divide_up(program, gemm.columns, tiling.columns)});
}

}  // namespace isobit::codegen::dot
