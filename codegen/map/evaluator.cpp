#include "codegen/map/evaluator.h"

#include <algorithm>
#include <utility>

#include "codegen/map/loop.h"
#include "codegen/map/reduction.h"
#include "codegen/nan_flow.h"
#include "language/loops.h"

namespace isobit::codegen::map {

using language::NodeId;
using language::Op;

Evaluator::Evaluator(Builder& builder, Machine& machine, Memory& memory, const Launch& launch,
                     const Part& part, Value thread)
    : b(builder),
      machine(machine),
      memory(memory),
      launch(launch),
      nest(part.nest),
      thread(thread),
      raw_bits_(bits_that_hide_nans(nest.program(), nest.roots())) {}

void Evaluator::run(std::span<Frame> frames) {
  std::vector<std::pair<NodeId, Frame*>> work;
  for (Frame& frame : frames) {
    for (const NodeId id : nest.scope(frame.scope).nodes) work.emplace_back(id, &frame);
  }
  std::ranges::stable_sort(work, {}, [&](const auto& entry) { return nest[entry.first].order; });

  std::vector<std::pair<Lanes*, PendingLoad>> in_flight;
  const auto finish_loads = [&] {
    for (const auto& [result, finish] : in_flight) *result = finish();
    in_flight.clear();
  };
  int phase = 0;
  for (const auto& [id, frame] : work) {
    if (std::exchange(phase, nest[id].phase) != nest[id].phase) finish_loads();
    if (nest.program()[id].op == Op::Load) {
      in_flight.emplace_back(&frame->values[id], issue(*frame, id));
    } else {
      frame->values[id] = compute(*frame, id);
    }
  }
  finish_loads();
}

const Lanes& Evaluator::value(const Frame& frame, NodeId id) const {
  const Frame* owner = &frame;
  while (owner->scope != nest[id].scope) owner = owner->parent;
  return owner->values.at(id);
}

std::vector<Lanes> Evaluator::values(const Frame& frame, std::span<const NodeId> ids) const {
  std::vector<Lanes> found;
  found.reserve(ids.size());
  for (const NodeId id : ids) found.push_back(value(frame, id));
  return found;
}

Mask Evaluator::mask(const Frame& frame, std::span<const Literal> literals) const {
  const LaneMath lanes = math(frame.width);
  Mask mask = frame.active;
  for (const auto [id, holds] : literals) {
    const Lanes& condition = value(frame, id);
    mask = lanes.narrow(mask, holds ? condition : lanes.apply(Op::Not, {&condition, 1}));
  }
  return mask;
}

Lanes Evaluator::compute(Frame& frame, NodeId id) {
  const language::Node& node = nest.program()[id];
  const LaneMath lanes = math(frame.width);
  if (node.op == Op::Loop) {
    frame.results[id] = emit_loop(*this, frame, id);
    return {};
  }
  if (is_reduction(node.op)) {
    return {is_inside_loop(nest.program(), id) ? reduce_in_loop(*this, frame, id)
                                               : reduce(*this, frame, node)};
  }
  switch (node.op) {
    case Op::Const:
    case Op::Size:
      return memory.extent(id);
    case Op::Result:
      return {frame.results.at(node.operands[0])[node.value]};
    case Op::Var:
    case Op::Carried:
      return frame.variables.at(static_cast<language::VarId>(node.value));
    case Op::Bits:
      return lanes.bits(value(frame, node.operands[0]), !raw_bits_.contains(id));
    case Op::Widen:
    case Op::Narrow:
    case Op::ToFloat:
    case Op::ToInt:
    case Op::FromBits:
      return lanes.convert(node, nest.program()[node.operands[0]].type,
                           value(frame, node.operands[0]));
    default:
      return lanes.apply(node.op, values(frame, node.operands));
  }
}

PendingLoad Evaluator::issue(const Frame& frame, NodeId id) {
  const language::Program& program = nest.program();
  const language::Node& node = program[id];
  const auto tensor = static_cast<language::TensorId>(node.value);
  const Guard& guard = nest[id].guard;
  unsigned checked = node.checked;
  // A load that may run where no use needs it can't lean on the checker's proof.
  for (size_t axis = 0; !guard.exact && axis < node.operands.size(); ++axis) {
    const language::Node& index = program[node.operands[axis]];
    const bool spans_axis = index.op == Op::Var && program.variables[index.value].extent ==
                                                       program.tensors[tensor].shape[axis];
    if (!spans_axis) checked |= 1U << axis;
  }
  const LaneMath lanes = math(frame.width);
  std::vector<Lanes> indices = values(frame, node.operands);
  const Mask inside = memory.check(lanes, tensor, indices, checked, mask(frame, guard.literals));
  return memory.load(lanes, tensor, std::move(indices), inside);
}

}  // namespace isobit::codegen::map
