#include "codegen/map/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "codegen/plan/graph.h"
#include "support/arithmetic.h"

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;
using language::Program;

// Code must serve every dyn size, so it is shaped for a large one.
constexpr int64_t kAssumedExtent = 4096;
// A reduction this long is worth a group of threads.
constexpr int64_t kLongReduction = 32;
// Operations in a block on the host: enough to pay for handing it to another core.
constexpr double kHostBlockWork = 1 << 19;
constexpr int kMaxHostLanes = 32;
constexpr int kLoopWidening = 4;
// Terms in a leaf on the host: eight of a Sum's groups, which then fill a register.
constexpr int kHostLeaf = 64;
// Vectors that a thread has in flight in a fused launch.
constexpr int kFusedUnroll = 4;

int64_t assumed(const Program& program, NodeId extent) {
  return std::max<int64_t>(program.constant(extent).value_or(kAssumedExtent), 1);
}

// The power of two that covers `value`, but at most `limit`.
int cover(int64_t value, int limit) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(value, 1, limit)));
}

NodeId ceil_div(Program& program, NodeId value, int64_t divisor) {
  const NodeId raised = program.apply(Op::Add, {value, program.integer(divisor - 1)});
  return program.apply(Op::Div, {raised, program.integer(divisor)});
}

// The longest among a scope's reductions, at any depth, or 0.
int64_t longest_reduction(const Nest& nest, int scope) {
  int64_t longest = 0;
  for (const int inner : nest.scope(scope).reductions) {
    longest = std::max(
        {longest, assumed(nest.program(), nest.extent(inner)), longest_reduction(nest, inner)});
  }
  return longest;
}

bool has_long_reduction_per_element(const Nest& nest) {
  const auto column = nest.scope(Nest::kColumn).variable;
  return column && nest.reductions_stride_by(Nest::kColumn, *column) &&
         longest_reduction(nest, Nest::kColumn) >= kLongReduction;
}

bool has_loop(const Program& program, const language::Store& store) {
  return std::ranges::any_of(plan::nodes_of(program, store),
                             [&](NodeId id) { return program[id].op == Op::Loop; });
}

void choose_width(Tiling& tiling, const language::Store& store, const Nest& nest, Layout stored,
                  const Target& target, const Knobs& knobs) {
  const Program& program = nest.program();
  const auto column = nest.scope(Nest::kColumn).variable;
  if (!column || !stored.unit_stride || jumps_with(program, store.indices, *column) ||
      has_long_reduction_per_element(nest)) {
    return;
  }
  const int size = size_of(program.tensors[store.tensor].dtype);
  const auto columns = std::bit_floor<uint64_t>(assumed(program, nest.extent(Nest::kColumn)));
  tiling.width =
      cover(static_cast<int64_t>(columns), std::clamp(knobs.vector / size, 1, kMaxHostLanes));
  // Each vector repeats all that a loop computes for the row, so the fewer the better.
  if (!target.is_gpu() && has_loop(program, store)) {
    tiling.width = cover(static_cast<int64_t>(columns), tiling.width * kLoopWidening);
  }
  // Only NVIDIA GPUs need their vectors aligned.
  const int access = std::min(tiling.width * size, kWidestAccess);
  if (target.vendor != Vendor::Nvidia || access <= stored.alignment) return;
  const int64_t known = program.constant(nest.extent(Nest::kColumn)).value_or(0);
  if (knobs.realign && known >= 4 * tiling.width && !is_scatter(program, store)) {
    tiling.fringe = 3 * tiling.width + static_cast<int>(known % tiling.width);
  } else {
    tiling.width = stored.alignment / size;
  }
}

// How many copies of a scope's code, for this many lanes each, are reasonable to compile.
int most_copies(const Nest& nest, int scope, int width) {
  constexpr size_t kMostOperations = 4096;
  if (!nest.scope(scope).reductions.empty()) return 1;
  const size_t operations = (nest.scope(scope).nodes.size() + 1) * width;
  return static_cast<int>(std::max<size_t>(kMostOperations / operations, 1));
}

// Loads in flight take registers. A dyn extent gets fewer, as a short one pays for them all.
int most_leaves(const Nest& nest, int scope, bool are_vectors, const Target& target) {
  constexpr int kBytesInFlight = 256;
  const Program& program = nest.program();
  int term_bytes = 0;
  for (const NodeId id : nest.scope(scope).nodes) {
    if (program[id].op == Op::Load) term_bytes += size_of(program[id].type.dtype);
  }
  const int on_gpu = kBytesInFlight / (kSumGroup * std::max(term_bytes, 4));
  const int most = !are_vectors ? 16 : target.is_gpu() ? on_gpu : 4;
  return std::max(program.constant(nest.extent(scope)) ? most : most / 4, 1);
}

// Returns the steps in a chunk, or 0 for the whole row.
int64_t deal_on_gpu(Tiling& tiling, const Nest& nest, int64_t vectors, const Knobs& knobs) {
  const int64_t reduction = longest_reduction(nest, Nest::kRow);
  const bool shares_row = reduction >= kLongReduction;
  tiling.group = cover(std::max(vectors, isobit::ceil_div(reduction, kSumGroup)), knobs.group);
  // Spread the row evenly over the steps that it needs.
  const int64_t steps = isobit::ceil_div(vectors, tiling.group * tiling.unroll);
  tiling.unroll = static_cast<int>(isobit::ceil_div(vectors, tiling.group * steps));
  // With a vector each, threads run on from one row into the next and none is idle.
  if (!shares_row && tiling.unroll == 1) tiling.group = 1;
  tiling.batch = knobs.threads / tiling.group;
  return shares_row ? 0 : 1;
}

int64_t deal_on_host(Tiling& tiling, const Nest& nest, int64_t vectors) {
  const auto count = [&](NodeId extent) {
    return static_cast<double>(assumed(nest.program(), extent));
  };
  tiling.unroll = static_cast<int>(std::min<int64_t>(tiling.unroll, vectors));
  const double row_work = nest.work(Nest::kRow, count);
  const double step_work = (nest.work(Nest::kColumn, count) + 1) * tiling.width * tiling.unroll;
  // Every chunk repeats the row's reductions, so it must dwarf them.
  const double wanted = std::max(kHostBlockWork, 8 * row_work) / step_work;
  const int64_t all = isobit::ceil_div(vectors, tiling.unroll);
  const double steps = std::clamp(wanted, 1.0, static_cast<double>(all));
  tiling.batch = static_cast<int>(std::max(kHostBlockWork / (row_work + steps * step_work), 1.0));
  return static_cast<int64_t>(steps);
}

// The store's elements, but for its first variables.
double count_points(const Program& program, const language::Store& store, int skipped) {
  double points = 1;
  for (const language::VarId variable : std::span(store.variables).subspan(skipped)) {
    points *= static_cast<double>(assumed(program, *program.variables[variable].extent));
  }
  return points;
}

// The knobs under which one store keeps all of a slice's threads busy, as if they were a block.
Knobs knobs_in_slice(const language::Store& store, const Nest& nest, int depth,
                     const Target& target, Knobs knobs) {
  const Program& program = nest.program();
  const bool has_column = nest.scope(Nest::kColumn).variable.has_value();
  const double elements = count_points(program, store, depth);
  const double rows =
      elements / static_cast<double>(has_column ? assumed(program, nest.extent(Nest::kColumn)) : 1);
  const auto share = [](double amount, int limit) {
    return static_cast<int>(
        std::bit_floor(static_cast<unsigned>(std::clamp<double>(amount, 1, limit))));
  };
  const int size = size_of(program.tensors[store.tensor].dtype);
  const double bytes = elements * size / knobs.group;
  knobs.threads = knobs.group;
  knobs.group = share(knobs.threads * knobs.unroll / rows, knobs.threads);
  if (knobs.group > target.wave && has_short_passes(nest, target)) knobs.group = target.wave;
  knobs.vector = share(bytes, knobs.vector);
  knobs.unroll = share(bytes / std::max(knobs.vector, size), kFusedUnroll);
  return knobs;
}

}  // namespace

bool has_short_passes(const Nest& nest, const Target& target) {
  constexpr size_t kSeveral = 3;
  constexpr int kMostLeaves = 4;
  const Program& program = nest.program();
  const std::vector<int>& reductions = nest.scope(Nest::kRow).reductions;
  const auto loads_argument = [&](NodeId id) {
    return program[id].op == Op::Load && !plan::loads_temporary(program, id);
  };
  return reductions.size() >= kSeveral &&
         longest_reduction(nest, Nest::kRow) <= kMostLeaves * kSumGroup * target.wave &&
         std::ranges::none_of(reductions, [&](int scope) {
           return std::ranges::any_of(nest.scope(scope).nodes, loads_argument);
         });
}

bool can_spread(const Nest& nest) {
  return nest.scope(Nest::kColumn).variable && longest_reduction(nest, Nest::kColumn) > kSumGroup;
}

Nest make_nest(const Program& program, const language::Store& store,
               const std::optional<language::Store>& rider, const Target& target,
               const Knobs& knobs, int depth) {
  Nest nest(program, store, std::ssize(store.variables) > depth, rider);
  // A slice's few elements would leave most of its threads idle.
  const bool are_few = knobs.fuse > 0 && count_points(program, store, depth) < target.wave;
  const bool spreads = (knobs.spread != 0 || are_few) && !rider && can_spread(nest);
  if (target.is_gpu() && (spreads || has_long_reduction_per_element(nest))) {
    return {program, store, false, rider};
  }
  return nest;
}

Tiling make_tiling(Program& program, const language::Store& store, const Nest& nest, Layout stored,
                   const Target& target, const Knobs& given, int depth) {
  const Knobs knobs =
      given.fuse > 0 && target.is_gpu() ? knobs_in_slice(store, nest, depth, target, given) : given;
  Tiling tiling;
  choose_width(tiling, store, nest, stored, target, knobs);
  const auto column = nest.scope(Nest::kColumn).variable;
  const NodeId one = program.integer(1);
  const NodeId columns = column ? nest.extent(Nest::kColumn) : one;
  tiling.columns = program.apply(Op::Sub, {columns, program.integer(tiling.fringe)});
  const NodeId vectors = ceil_div(program, tiling.columns, tiling.width);

  tiling.unroll = std::min(knobs.unroll, most_copies(nest, Nest::kColumn, tiling.width));
  const int64_t count = assumed(program, vectors);
  const int64_t steps =
      target.is_gpu() ? deal_on_gpu(tiling, nest, count, knobs) : deal_on_host(tiling, nest, count);
  tiling.row_steps = ceil_div(program, vectors, tiling.group * tiling.unroll);
  tiling.steps = steps == 0 ? tiling.row_steps : program.integer(steps);
  tiling.chunks = steps == 0 ? one : ceil_div(program, tiling.row_steps, steps);

  tiling.items = program.apply(Op::Mul, {tiling.chunks, program.apply(Op::Min, {columns, one})});
  for (const language::VarId variable : std::span(store.variables).subspan(depth)) {
    if (variable == column) continue;
    tiling.items = program.apply(Op::Mul, {tiling.items, *program.variables[variable].extent});
  }
  tiling.blocks = ceil_div(program, tiling.items, tiling.batch);
  return tiling;
}

Slicing make_slicing(Program& program, const Fusion& fusion, std::span<const Tiling> tilings,
                     const Target& target, const Knobs& knobs) {
  Slicing slicing{knobs.threads / knobs.group, program.integer(1)};
  if (!target.is_gpu()) {
    double blocks = 1 / kHostBlockWork;  // That one slice is worth.
    for (const Tiling& tiling : tilings) {
      blocks += static_cast<double>(assumed(program, tiling.items)) / tiling.batch;
    }
    slicing.batch = static_cast<int>(std::max(1 / blocks, 1.0));
  }
  for (const NodeId extent : fusion.leading) {
    slicing.slices = program.apply(Op::Mul, {slicing.slices, extent});
  }
  slicing.blocks = ceil_div(program, slicing.slices, slicing.batch);
  return slicing;
}

LeafShape leaf_shape(const Nest& nest, int scope, Op op, int outer_width, int threads,
                     const Target& target) {
  const Scope& inner = nest.scope(scope);
  const int64_t extent = assumed(nest.program(), nest.extent(scope));
  // Lanes and threads are better spent on a reduction inside that reads along its own variable.
  const bool defers = nest.reductions_stride_by(scope, *inner.variable) &&
                      longest_reduction(nest, scope) >= kLongReduction;
  const bool gathers = nest.strides_by(scope, *inner.variable);
  LeafShape shape{.width = outer_width};
  if (outer_width == 1 && op != Op::Fold && op != Op::Loop && extent >= kSumGroup && !defers &&
      (!gathers || (threads > 1 && extent > kSumGroup))) {
    const int64_t tidy = std::gcd<int64_t>(extent, kHostLeaf);
    const int host_width = tidy >= kSumGroup ? static_cast<int>(tidy) : cover(extent, 16);
    shape = {true, target.is_gpu() ? kSumGroup : host_width,
             cover(isobit::ceil_div(extent, kSumGroup), threads)};
  }
  const int copies = std::min(most_copies(nest, scope, std::min(shape.width, kSumGroup)),
                              most_leaves(nest, scope, shape.is_vector, target));
  shape.unroll = static_cast<int>(std::bit_floor<unsigned>(copies));
  return shape;
}

}  // namespace isobit::codegen::map
