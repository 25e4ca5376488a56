#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"
#include "codegen/plan/passes.h"

namespace isobit::codegen::plan {
namespace {

bool in_range(const Program& program, NodeId index, NodeId extent, Intervals& intervals) {
  const language::Node& node = program[index];
  if (node.op == Op::Var && program.variables[node.value].extent == extent) return true;
  const auto [least, most] = intervals[index];
  return least >= 0 && most < program.constant(extent).value_or(0);
}

Store check_loads(Program& program, const Store& store) {
  Intervals intervals(program);
  return rewrite(program, store, [&](NodeId, NodeId id) {
    if (program[id].op != Op::Load) return id;
    language::Node load = program[id];
    const std::vector<NodeId>& shape = program.tensors[load.value].shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (!in_range(program, load.operands[axis], shape[axis], intervals))
        load.checked |= 1 << axis;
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
