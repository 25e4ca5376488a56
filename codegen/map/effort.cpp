#include "codegen/map/effort.h"

#include <algorithm>
#include <cmath>

#include "codegen/plan/graph.h"

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;
using language::VarId;

// Operations that the IR doesn't show.
constexpr double kToFindItem = 24;  // From the numbers of the block and the thread.
constexpr double kToAddress = 4;    // Of one access.
constexpr double kToRealign = 20;   // A misaligned vector, by shifts in registers.
constexpr double kToTestLane = 2;   // Where a vector may straddle a condition.

constexpr double kRegisterBytes = 4;
constexpr double kAddressBytes = 8;
constexpr double kSectorBytes = 32;  // The least that memory moves.
// Narrow and misaligned accesses touch a sector more than once, which the cache mostly absorbs.
constexpr double kAlignedAccessBytes = 0.1;
constexpr double kMisalignedAccessBytes = 0.5;
constexpr double kShareReadAgain = 0.02;  // Of a vector, for each further access that it takes.
// The cache delivers about seven times the bytes that memory does.
constexpr double kCachedShare = 1.0 / 7;

class Counter {
 public:
  Counter(const Part& part, const Setting& setting, const Fusion* fusion)
      : part_(part),
        nest_(part.nest),
        program_(part.nest.program()),
        setting_(setting),
        target_(setting.target),
        fusion_(fusion) {}

  // The row's own work, then that of the thread's vectors.
  Effort item() const {
    const Tiling& tiling = part_.tiling;
    Effort effort = turn(Nest::kRow, 1, tiling.group, {});
    effort.operations += kToFindItem;
    if (fusion_ != nullptr && tiling.group == target_.wave && has_short_passes(nest_, target_)) {
      // Each term stays in a pair of registers, which the block's idle waves must have too.
      const double terms = count(nest_.extent(nest_.scope(Nest::kRow).reductions.front()));
      effort.kept_registers = 2 * kSumGroup * std::ceil(terms / (kSumGroup * tiling.group));
    }

    const double steps = count(tiling.steps);
    const double vectors = steps * tiling.unroll;
    const double lanes_in_row = count(tiling.chunks) * vectors * tiling.group * tiling.width;
    Effort vector = column_turn(tiling.width);
    vector.bytes *= count(tiling.columns) / std::max(lanes_in_row, 1.0);
    effort.add_work(vector, vectors);
    effort.held_bytes += vector.held_bytes * tiling.unroll;

    // With one step, the columns' loads overlap the row's reductions.
    const bool overlaps = steps == 1 && !nest_.scope(Nest::kRow).reductions.empty();
    effort.waiting_cycles += overlaps ? 0 : vector.waiting_cycles * steps;
    if (tiling.fringe > 0) {
      // A whole wave waits for the few threads that have a share.
      const double rounds =
          std::max(tiling.fringe, target_.wave) / (count(tiling.chunks) * tiling.group);
      const Effort single = column_turn(1);
      effort.operations += rounds * single.operations;
      effort.waiting_cycles += rounds * single.waiting_cycles;
      effort.bytes += vector.bytes * vectors * tiling.fringe / count(tiling.columns);
    }
    return effort;
  }

 private:
  double count(NodeId extent) const {
    return static_cast<double>(program_.evaluate(extent, setting_.dyn));
  }

  bool is_local(int64_t tensor) const {
    return fusion_ != nullptr && fusion_->locals.contains(static_cast<language::TensorId>(tensor));
  }

  // A term that each element of a row reads for a reduction of its own, as when all pairs meet.
  bool is_cached(NodeId load, int scope) const {
    const auto varies = [&](NodeId id) {
      const std::vector<VarId>& variables = part_.store.variables;
      return !variables.empty() && program_.depends_on(id, variables.back());
    };
    return scope > Nest::kColumn && plan::loads_temporary(program_, load) && !varies(load) &&
           std::ranges::any_of(nest_.scope(scope).nodes, varies);
  }

  Effort column_turn(int width) const {
    const auto column = nest_.scope(Nest::kColumn).variable;
    Effort effort = turn(Nest::kColumn, width, 1, column);
    effort.add_work(access(part_.store.tensor, part_.store.indices, width, column), 1);
    return effort;
  }

  // A load or a store of `width` lanes, which run along a variable.
  Effort access(language::TensorId tensor, std::span<const NodeId> indices, int width,
                std::optional<VarId> along) const {
    const auto moves = [&](NodeId index) { return along && program_.depends_on(index, *along); };
    // The whole wave shares one element, which the cache has.
    if (std::ranges::none_of(indices, moves)) return {.operations = 1 + kToAddress};

    const Layout& layout = setting_.layouts[tensor];
    const double bytes = size_of(program_.tensors[tensor].dtype) * width;
    const double wide_accesses = std::ceil(bytes / kWidestAccess);
    const bool jumps = !layout.unit_stride || jumps_with(program_, indices, *along);
    if (is_local(tensor) && target_.is_gpu()) return {.operations = jumps ? width : wide_accesses};
    if (jumps) {
      // A sector for each lane. The wider a vector, the further apart neighbouring threads are too.
      const double spread = 1 + static_cast<double>(width) / kWidestAccess;
      return {width * (1 + kToAddress), width * kSectorBytes * spread, width * kRegisterBytes};
    }
    const double held = std::max(bytes, kRegisterBytes);
    if (target_.vendor != Vendor::Nvidia) return {wide_accesses + kToAddress, bytes, held};
    if (setting_.knobs.realign && bytes >= kWidestAccess &&
        (layout.alignment < 8 || part_.tiling.fringe > 0)) {
      return {kToRealign, bytes + (wide_accesses + 1) * kAlignedAccessBytes, held + kWidestAccess};
    }
    const double accesses = bytes / std::min<double>(bytes, layout.alignment);
    const double extra =
        layout.alignment < kWidestAccess ? kMisalignedAccessBytes : kAlignedAccessBytes;
    const double wasted = accesses * extra + (accesses - 1) * kShareReadAgain * bytes;
    return {accesses + kToAddress, bytes + wasted, held};
  }

  // Whether a load's guard may change within a vector, as it may where the row starts anywhere.
  bool may_straddle(NodeId load, std::optional<VarId> along) const {
    return setting_.knobs.realign &&
           std::ranges::any_of(nest_[load].guard.literals, [&](Literal literal) {
             return along && program_.depends_on(literal.condition, *along);
           });
  }

  // One turn of a scope, whose lanes and neighbouring threads run along a variable. Its loads are
  // in flight together, so it waits for them once.
  Effort turn(int scope, int width, int threads, std::optional<VarId> along) const {
    Effort effort;
    for (const NodeId id : nest_.scope(scope).nodes) {
      const language::Node& node = program_[id];
      if (node.op == Op::Load) {
        Effort load = access(static_cast<int>(node.value), node.operands, width, along);
        if (width > 1 && may_straddle(id, along)) {
          // The code for a vector at an edge takes registers whether or not it runs.
          load.operations += kToTestLane * width;
          load.held_bytes += kAddressBytes * width;
        }
        if (is_cached(id, scope)) load.bytes *= kCachedShare;
        effort.add_work(load, 1);
        effort.held_bytes += load.held_bytes;
        const double cycles = is_local(node.value) ? kLocalLoadCycles : kLoadCycles;
        effort.waiting_cycles = std::max(effort.waiting_cycles, cycles);
      } else if (node.op != Op::Const && !is_reduction(node.op)) {
        effort.operations += along && program_.depends_on(id, *along) ? width : 1;
      }
    }
    for (const NodeId id : nest_.scope(scope).nodes) {
      if (is_reduction(program_[id].op)) add_reduction(effort, program_[id], width, threads, along);
    }
    return effort;
  }

  // A thread takes its leaves a few at a time, and then meets the others that share the reduction.
  void add_reduction(Effort& effort, const language::Node& node, int width, int threads,
                     std::optional<VarId> along) const {
    const auto variable = static_cast<VarId>(node.value);
    const int scope = nest_.scope_of_variable(variable);
    const LeafShape shape = leaf_shape(nest_, scope, node.op, width, threads, target_);
    Effort leaf = shape.is_vector ? turn(scope, shape.width, 1, variable)
                                  : turn(scope, width, threads, along);
    const double terms = count(nest_.extent(scope));
    const int at_once = program_.constant(nest_.extent(scope)) ? 1 : shape.unroll;
    const double leaves = std::ceil(terms / (shape.terms() * at_once)) * at_once;
    leaf.operations += shape.width;
    leaf.bytes *= terms / std::max(leaves * shape.terms(), 1.0);
    effort.add_work(leaf, leaves);
    effort.held_bytes += leaf.held_bytes * std::min<double>(leaves, shape.unroll);
    effort.waiting_cycles += leaf.waiting_cycles * std::ceil(leaves / shape.unroll);
    effort.waiting_cycles += kShuffleCycles * std::log2(std::min(shape.threads, target_.wave));
    // Waves meet between two barriers, where the first loads and adds a value from each.
    const int waves = shape.threads / target_.wave;
    if (waves > 1) effort.waiting_cycles += 2 * (kBarrierCycles + waves);
  }

  const Part& part_;
  const Nest& nest_;
  const language::Program& program_;
  const Setting& setting_;
  const Target& target_;
  const Fusion* fusion_;
};

}  // namespace

Effort count_effort(const Part& part, const Setting& setting, const Fusion* fusion) {
  return Counter(part, setting, fusion).item();
}

}  // namespace isobit::codegen::map
