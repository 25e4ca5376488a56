#include "codegen/plan/extents.h"

#include <algorithm>

#include "codegen/plan/conditions.h"
#include "codegen/plan/index_form.h"

namespace isobit::codegen::plan {
namespace {

// A bound past this comes from the limit on a dyn size, and says nothing of a call.
constexpr int64_t kLongestAxis = int64_t{1} << 30;

// What is left of the index's interval where the guard holds.
Interval under(const Program& program, NodeId guard, NodeId index, Interval interval) {
  const bool holds = program[guard].op != Op::Not;
  const language::Node& test = program[holds ? guard : program[guard].operands[0]];
  if (test.op != Op::Less && test.op != Op::LessEqual) return interval;
  // low + gap <= high
  const NodeId low = test.operands[holds ? 0 : 1];
  const NodeId high = test.operands[holds ? 1 : 0];
  const int64_t gap = (test.op == Op::Less) == holds ? 1 : 0;
  const auto bound = program.constant(low == index ? high : low);
  if (!bound || *bound < -kLongestAxis || *bound > kLongestAxis) return interval;
  if (low == index) interval.most = std::min(interval.most, *bound - gap);
  if (high == index) interval.least = std::max(interval.least, *bound + gap);
  return interval;
}

}  // namespace

void tighten_extents(Program& program, int let) {
  const std::vector<VarId>& parameters = program.lets[let].parameters;
  const auto is_call = [&](NodeId id) {
    return program[id].op == Op::Let && program[id].value == let;
  };
  std::vector<Interval> used(parameters.size(), {0, -1});
  Intervals intervals(program);
  for (const Store& store : program.stores) {
    if (std::ranges::none_of(nodes_of(program, store), is_call)) continue;
    for (const auto& [id, guards] : find_guards(program, store)) {
      for (size_t axis = 0; is_call(id) && axis < used.size(); ++axis) {
        const NodeId index = program[id].operands[axis];
        Interval interval = intervals[index];
        for (const NodeId guard : guards) interval = under(program, guard, index, interval);
        used[axis] = {std::min(used[axis].least, interval.least),
                      std::max(used[axis].most, interval.most)};
      }
    }
  }
  for (size_t axis = 0; axis < used.size(); ++axis) {
    const auto [least, most] = used[axis];
    if (most < 0 || most >= kLongestAxis) continue;
    // Where the checker found an extent, it proved that no index is negative.
    const std::optional<NodeId> known = program.variables[parameters[axis]].extent;
    if (known ? program.constant(*known) > most + 1 : least == 0) {
      program.variables[parameters[axis]].extent = program.integer(most + 1);
    }
  }
}

}  // namespace isobit::codegen::plan
