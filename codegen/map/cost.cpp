#include "codegen/map/cost.h"

#include <algorithm>
#include <cmath>

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;

// For one SM, fitted to timings of the shipped kernels on sm_90. Other GPUs use them too.
constexpr double kCyclesPerMicrosecond = 1750;
constexpr double kBytesPerCycle = 18;        // When all the SMs share the memory's bandwidth.
constexpr double kBytesPerCycleAlone = 100;  // When few do.
constexpr double kRoundTripCycles = 310;
constexpr double kLocalCycles = 30;
constexpr double kBlockStartCycles = 135;
constexpr double kBarrierCycles = 20;
constexpr double kShuffleCycles = 8;
constexpr double kIssueCycles = 0.56;  // For each node of the IR; many cost nothing.
constexpr double kDependentCycles = 1.2;
constexpr double kIdleBlocks = 0.36;  // A block's place stays empty until its slowest wave ends.
constexpr double kBaseRegisters = 34;
constexpr double kRegistersPerByte = 0.16;
constexpr double kSchedulers = 4;
constexpr double kResidentThreads = 2048;
constexpr double kResidentBlocks = 32;
constexpr double kRegisters = 65536;
constexpr double kLaunchMicroseconds = 0.8;

constexpr double kHostOperationsPerMicrosecond = 6000;

// What one thread does.
struct Effort {
  double instructions = 0;
  double bytes = 0;      // To and from memory, weighted by how badly they are laid out.
  double in_flight = 0;  // Bytes of loads that it holds at once.
  double stalls = 0;     // Cycles that it spends waiting.

  void add(const Effort& other, double times) {
    instructions += times * other.instructions;
    bytes += times * other.bytes;
  }
};

class PartModel {
 public:
  PartModel(const Part& part, const Setting& setting, const Fusion* fusion = nullptr)
      : part_(part),
        nest_(part.nest),
        program_(part.nest.program()),
        fusion_(fusion),
        layouts_(setting.layouts),
        target_(setting.target),
        knobs_(setting.knobs),
        dyn_(setting.dyn) {}

  double count(NodeId extent) const { return static_cast<double>(program_.evaluate(extent, dyn_)); }

  Effort thread() const {
    constexpr double kIndexing = 24;
    const Tiling& tiling = part_.tiling;

    Effort effort = turn(Nest::kRow, 1, tiling.group, {});
    Effort vector = column_turn(tiling.width);

    const double steps = count(tiling.steps);
    const double vectors = steps * tiling.unroll;
    const double slots = count(tiling.chunks) * vectors * tiling.group * tiling.width;
    const double used = count(tiling.columns) / std::max(slots, 1.0);
    vector.bytes *= used;
    effort.add(vector, vectors);
    effort.instructions += kIndexing;
    effort.in_flight += vector.in_flight * tiling.unroll;

    // With one step, the columns' loads overlap the row's reductions.
    const bool overlaps = steps == 1 && !nest_.scope(Nest::kRow).reductions.empty();
    effort.stalls += overlaps ? 0 : vector.stalls * steps;
    if (tiling.fringe > 0) {
      // A whole wave waits for the few threads that have a share.
      const double rounds =
          std::max(tiling.fringe, target_.wave) / (count(tiling.chunks) * tiling.group);
      const Effort single = column_turn(1);
      effort.instructions += rounds * single.instructions;
      effort.stalls += rounds * single.stalls;
      effort.bytes += vector.bytes * vectors * tiling.fringe / count(tiling.columns);
    }
    return effort;
  }

 private:
  bool is_local(int64_t tensor) const {
    return fusion_ != nullptr && fusion_->locals.contains(static_cast<language::TensorId>(tensor));
  }

  Effort column_turn(int width) const {
    const auto column = nest_.scope(Nest::kColumn).variable;
    Effort effort = turn(Nest::kColumn, width, 1, column);
    effort.add(access(part_.store.tensor, part_.store.indices, width, column), 1);
    return effort;
  }

  Effort access(language::TensorId tensor, std::span<const NodeId> indices, int width,
                std::optional<language::VarId> along) const {
    constexpr double kAddressing = 4;
    constexpr double kSector = 32;
    const double size = size_of(program_.tensors[tensor].dtype);
    const Layout& layout = layouts_[tensor];
    const auto moves = [&](NodeId index) { return along && program_.depends_on(index, *along); };
    if (std::ranges::none_of(indices, moves)) return {1 + kAddressing};
    const double bytes = size * width;
    const bool jumps = !layout.unit_stride || jumps_with(program_, indices, *along);
    if (is_local(tensor) && target_.is_gpu()) return {jumps ? width : std::ceil(bytes / 16)};
    if (jumps) {
      // Neighbouring threads, too, are further apart the wider their vectors are.
      return {width * (1 + kAddressing), width * kSector * (1 + width / 16.0), 4.0 * width};
    }
    const double held = std::max(bytes, 4.0);
    if (target_.vendor != Vendor::Nvidia) return {std::ceil(bytes / 16) + kAddressing, bytes, held};
    if (knobs_.realign && bytes >= 16 && (layout.alignment < 8 || part_.tiling.fringe > 0)) {
      constexpr double kRealigning = 20;
      return {kRealigning, bytes * 1.02, held + 16};
    }
    const double piece = std::min<double>(bytes, layout.alignment);
    // Narrow and misaligned accesses touch sectors more than once.
    const double waste = (layout.alignment < 16 ? 0.5 : 0.1) / piece + 0.02 * (bytes / piece - 1);
    return {bytes / piece + kAddressing, bytes * (1 + waste), held};
  }

  // Whether a load's guard may change within a vector, as it may where the row starts anywhere.
  bool may_straddle(NodeId load, std::optional<language::VarId> along) const {
    return knobs_.realign && std::ranges::any_of(nest_[load].guard.literals, [&](Literal literal) {
             return along && program_.depends_on(literal.condition, *along);
           });
  }

  // One turn of a scope, whose lanes and neighbouring threads run along a variable.
  Effort turn(int scope, int width, int threads, std::optional<language::VarId> along) const {
    Effort effort;
    for (const NodeId id : nest_.scope(scope).nodes) {
      const language::Node& node = program_[id];
      if (node.op == Op::Load) {
        Effort load = access(static_cast<int>(node.value), node.operands, width, along);
        if (width > 1 && may_straddle(id, along)) {
          // The code for a vector at an edge takes registers whether or not it runs.
          load.instructions += 2 * width;
          load.in_flight += 8 * width;
        }
        effort.add(load, 1);
        effort.in_flight += load.in_flight;
        const double latency = is_local(node.value) ? kLocalCycles : kRoundTripCycles;
        effort.stalls = std::max(effort.stalls, latency);
      } else if (node.op != Op::Const && !is_reduction(node.op)) {
        effort.instructions += along && program_.depends_on(id, *along) ? width : 1;
      }
    }
    for (const NodeId id : nest_.scope(scope).nodes) {
      if (is_reduction(program_[id].op)) add_reduction(effort, program_[id], width, threads, along);
    }
    return effort;
  }

  void add_reduction(Effort& effort, const language::Node& node, int width, int threads,
                     std::optional<language::VarId> along) const {
    const auto variable = static_cast<language::VarId>(node.value);
    const int scope = nest_.scope_of_variable(variable);
    const LeafShape shape = leaf_shape(nest_, scope, node.op, width, threads, target_);
    Effort leaf = shape.is_vector ? turn(scope, shape.width, 1, variable)
                                  : turn(scope, width, threads, along);
    const double terms = count(nest_.extent(scope));
    const int at_once = program_.constant(nest_.extent(scope)) ? 1 : shape.unroll;
    const double leaves = std::ceil(terms / (shape.terms() * at_once)) * at_once;
    leaf.instructions += shape.width;
    leaf.bytes *= terms / std::max(leaves * shape.terms(), 1.0);
    effort.add(leaf, leaves);
    effort.in_flight += leaf.in_flight * std::min<double>(leaves, shape.unroll);
    effort.stalls += leaf.stalls * std::ceil(leaves / shape.unroll);
    effort.stalls += kShuffleCycles * std::log2(std::min(shape.threads, target_.wave));
    if (shape.threads > target_.wave) effort.stalls += 2 * kBarrierCycles + shape.threads / 16.0;
  }

  const Part& part_;
  const Nest& nest_;
  const language::Program& program_;
  const Fusion* fusion_;
  std::span<const Layout> layouts_;
  const Target& target_;
  const Knobs& knobs_;
  std::span<const int64_t> dyn_;
};

// The busiest SM is held back by the slowest of four limits, and a little by the others.
double gpu_cycles(const Effort& thread, double blocks, int threads, const Target& target) {
  const double own = std::ceil(blocks / target.processors);
  const double registers = kBaseRegisters + kRegistersPerByte * thread.in_flight;
  const double room = std::min(kResidentThreads, kRegisters / registers) / threads;
  const double resident = std::clamp(std::floor(room), 1.0, kResidentBlocks);
  const double rounds = std::max(own / resident * (1 + kIdleBlocks / resident), 1.0);

  const double memory =
      std::max(blocks / target.processors / kBytesPerCycle, own / kBytesPerCycleAlone) *
      thread.bytes * threads;
  const double issue =
      std::ceil(own * threads / target.wave / kSchedulers) * thread.instructions * kIssueCycles;
  const double latency = rounds * (thread.stalls + thread.instructions * kDependentCycles);
  const double starts = own * kBlockStartCycles;
  // Past what a thread may have, the loads can't all be in flight.
  const double spills = registers > std::min(kRegisters / threads, 128.0) ? 2 : 1;
  return spills * std::hypot(std::hypot(memory, issue), std::hypot(latency, starts));
}

double host_time(double instructions, double blocks, const Target& target) {
  const double cores = std::clamp<double>(blocks, 1, target.processors);
  return instructions / (kHostOperationsPerMicrosecond * cores);
}

}  // namespace

double estimate_time(std::span<const Part> parts, const Setting& setting) {
  const Target& target = setting.target;
  double time = kLaunchMicroseconds;
  for (const Part& part : parts) {
    const PartModel model(part, setting);
    const Effort thread = model.thread();
    const double blocks = model.count(part.tiling.blocks);
    time += target.is_gpu()
                ? gpu_cycles(thread, blocks, setting.knobs.threads, target) / kCyclesPerMicrosecond
                : host_time(model.count(part.tiling.items) * thread.instructions, blocks, target);
  }
  return time;
}

double estimate_fused_time(std::span<const Part> parts, const Fusion& fusion,
                           const Slicing& slicing, const Setting& setting) {
  const Target& target = setting.target;
  Effort whole{.stalls = kBarrierCycles * static_cast<double>(fusion.after_barrier.size())};
  for (const Part& part : parts) {
    const PartModel model(part, setting, &fusion);
    const Effort item = model.thread();
    const double items = model.count(part.tiling.items);
    if (!target.is_gpu()) {
      whole.add(item, items);
      continue;
    }
    // Whole waves skip a turn in which they have no item, but then wait for the others.
    const double turns = model.count(part.tiling.blocks);
    const double busy = std::max<double>(items * part.tiling.group, target.wave);
    // None skips where a reduction spans several waves, for all must reach its barriers.
    const bool may_skip = part.tiling.group <= target.wave;
    const double issued = may_skip ? std::min(busy / setting.knobs.group, turns) : turns;
    whole.instructions += issued * item.instructions;
    whole.bytes += items / part.tiling.batch * item.bytes;
    whole.in_flight = std::max(whole.in_flight, item.in_flight);
    whole.stalls += turns * item.stalls + (turns - issued) * item.instructions * kDependentCycles;
  }
  const PartModel sizes(parts.front(), setting);
  const double blocks = sizes.count(slicing.blocks);
  return kLaunchMicroseconds +
         (target.is_gpu()
              ? gpu_cycles(whole, blocks, setting.knobs.threads, target) / kCyclesPerMicrosecond
              : host_time(sizes.count(slicing.slices) * whole.instructions, blocks, target));
}

}  // namespace isobit::codegen::map
