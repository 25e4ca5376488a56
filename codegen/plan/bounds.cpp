#include <algorithm>
#include <optional>
#include <unordered_map>

#include "codegen/plan/graph.h"
#include "codegen/plan/passes.h"

namespace isobit::codegen::plan {
namespace {

struct Interval {
  int64_t least = 0;
  int64_t most = 0;
};

using Intervals = std::unordered_map<NodeId, Interval>;

// Larger bounds are forgotten, so that no arithmetic on them overflows.
constexpr int64_t kLargestBound = int64_t{1} << 31;

std::optional<Interval> combine(Op op, Interval a, Interval b) {
  if (op == Op::Add) return Interval{a.least + b.least, a.most + b.most};
  if (op == Op::Sub) return Interval{a.least - b.most, a.most - b.least};
  if (a.least < 0 || b.least <= 0) return std::nullopt;
  if (op == Op::Mul) return Interval{a.least * b.least, a.most * b.most};
  if (op == Op::Div) return Interval{a.least / b.most, a.most / b.least};
  if (op == Op::Mod) return Interval{0, b.most - 1};
  return std::nullopt;
}

std::optional<Interval> interval_of(const Program& program, NodeId id, const Intervals& known) {
  const language::Node& node = program[id];
  if (node.type.kind != language::Type::Int) return std::nullopt;
  if (node.op == Op::Const) return Interval{node.value, node.value};
  if (node.op == Op::Var) {
    const auto extent = program.constant(*program.variables[node.value].extent);
    return extent ? std::optional(Interval{0, std::max<int64_t>(*extent, 1) - 1}) : std::nullopt;
  }
  if (node.operands.size() != 2) return std::nullopt;
  const auto a = known.find(node.operands[0]);
  const auto b = known.find(node.operands[1]);
  if (a == known.end() || b == known.end()) return std::nullopt;
  return combine(node.op, a->second, b->second);
}

bool in_range(const Program& program, NodeId index, NodeId extent, const Intervals& known) {
  const language::Node& node = program[index];
  if (node.op == Op::Var && program.variables[node.value].extent == extent) return true;
  const auto interval = known.find(index);
  return interval != known.end() && interval->second.least >= 0 &&
         interval->second.most < program.constant(extent).value_or(0);
}

Store check_loads(Program& program, const Store& store) {
  Intervals known;
  return rewrite(program, store, [&](NodeId, NodeId id) {
    const std::optional<Interval> interval = interval_of(program, id, known);
    if (interval && interval->least >= -kLargestBound && interval->most <= kLargestBound) {
      known[id] = *interval;
    }
    if (program[id].op != Op::Load) return id;
    language::Node load = program[id];
    const std::vector<NodeId>& shape = program.tensors[load.value].shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (!in_range(program, load.operands[axis], shape[axis], known)) load.checked |= 1 << axis;
    }
    return program.add(std::move(load));
  });
}

}  // namespace

void check_moved_loads(Program& program) {
  for (Store& store : program.stores) {
    if (program.tensors[store.tensor].role == Role::Temporary || has_dot(program, store)) {
      store = check_loads(program, store);
    }
  }
}

}  // namespace isobit::codegen::plan
