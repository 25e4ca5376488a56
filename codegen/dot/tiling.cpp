#include "codegen/dot/tiling.h"

#include <algorithm>

#include "codegen/overlap.h"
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
  ProductSource product(gemm);
  product.add_groups();
  product.add_scratch("order", tensors.order);
  product.add_scratch("starts", tensors.starts);
  product.add_scratch("counts", tensors.counts);
  TemplateLaunch launch{.name = "sort",
                        .loop = {"Sort", "walks/sort.cuh"},
                        .threads = kSortThreads,
                        .shared_bytes = 2 * 4 * gemm.grouping.buckets()};
  const int sharers = count_only ? 1 : kSortSharers;
  launch.constant("kRunRows", kSortRunRows);
  launch.constant("kSharers", sharers);
  launch.constant("kStages", static_cast<int>(gemm.problem.plan.stages.size()));
  launch.flag("kCountOnly", count_only);
  executable.steps.emplace_back(make_step(gemm, launch, product)).blocks =
      executable.program.apply(Op::Mul, {runs, executable.program.integer(sharers)});
}

// Stages whose rows fall into the same groups share one sort, unless a stage in between could have
// changed what decides the groups.
std::string sort_name(const Gemm& gemm) {
  ProductSource groups(gemm);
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
  const NodeId counts =
      program.apply(Op::Mul, {counting, program.integer(gemm.grouping.buckets())});
  const NodeId starts =
      program.integer(gemm.grouping.buckets() + 1 + std::ssize(gemm.problem.plan.stages));
  program.tensors.push_back({name, DType::I32, {rows}, Role::Temporary});
  program.tensors.push_back({name + " starts", DType::I32, {starts}, Role::Temporary});
  program.tensors.push_back({name + " counts", DType::I32, {counts}, Role::Temporary});
  add_sort_step(gemm, tensors, true, counting, executable);
  add_sort_step(gemm, tensors, false, runs, executable);
  hoist_sort(gemm.problem, gemm.stage, 2, executable.steps);
  return tensors;
}

void require_countable(NodeId extent, std::string_view what, Program& program) {
  const NodeId fits = program.apply(Op::LessEqual, {extent, program.integer(kMaxCount)});
  if (program.constant(fits) == 1) return;
  program.requirements.push_back({fits, fmt::format("a dot has at most {} {}", kMaxCount, what)});
}

}  // namespace

void prepare_tiles(const Gemm& gemm, const Tiling& tiling, ProductSource& product,
                   TemplateLaunch& launch, Executable& executable) {
  Program& program = executable.program;
  require_countable(gemm.rows(program), "rows", program);
  require_countable(gemm.columns, "columns", program);
  require_countable(gemm.depth, "terms", program);
  require_countable(most_tiles(gemm, tiling, program), "tiles", program);

  product.add_groups();
  product.add_product();
  launch.constant("kRows", tiling.rows);
  launch.constant("kRowUnit", tiling.row_unit);
  launch.constant("kApartRows", tiling.apart_rows);
  launch.constant("kColumns", tiling.columns);
  launch.constant("kDepth", tiling.depth);
  launch.flag("kWholeSteps", program.constant(gemm.depth).value_or(1) % tiling.depth == 0);
  if (gemm.grouping.is_dense()) {
    launch.part("Walk", {"DenseWalk", "walks/listed.cuh"});
  } else if (tiling.scan) {
    launch.part("Walk", {"ScannedWalk", "walks/scanned.cuh"});
  } else {
    launch.part("Walk", {"SortedWalk", "walks/listed.cuh"});
    const SortTensors sorted = sort_rows(gemm, executable);
    product.add_scratch("order", sorted.order);
    product.add_scratch("starts", sorted.starts);
    product.add_method("int* claims()", fmt::format("starts() + kBuckets + {}", 1 + gemm.stage));
  }
  launch.flag("kEarly", starts_early(gemm.problem, gemm.stage, executable.steps));
}

void prepare_patches(const Gemm& gemm, int team_threads, int row_waves, TemplateLaunch& launch) {
  launch.constant("kTeamThreads", team_threads);
  launch.constant("kRowWaves", row_waves);
  launch.part("Carry", gemm.folds() ? Part{"PatchFold", "carries/patch_fold.cuh"}
                                    : Part{"PatchDot", "carries/patch_dot.cuh"});
}

NodeId most_tiles(const Gemm& gemm, const Tiling& tiling, Program& program) {
  const NodeId rows = gemm.rows(program);
  NodeId down = divide_up(program, rows, tiling.rows);
  if (!gemm.grouping.is_dense()) {
    const NodeId with_partial =
        program.apply(Op::Add, {down, program.integer(gemm.grouping.buckets())});
    down = tiling.scan ? rows : program.apply(Op::Min, {with_partial, rows});
  }
  return program.apply(Op::Mul, {down, divide_up(program, gemm.columns, tiling.columns)});
}

}  // namespace isobit::codegen::dot
