#include <algorithm>

#include "codegen/plan/graph.h"
#include "codegen/plan/passes.h"

namespace isobit::codegen::plan {
namespace {

// Whether it reads an element of an inout other than the one that the store writes.
bool reads_around(const Program& program, const Store& store, NodeId root) {
  return std::ranges::any_of(nodes_of(program, root), [&](NodeId id) {
    const language::Node& node = program[id];
    return node.op == Op::Load && program.tensors[node.value].role == Role::InOut &&
           (node.value != store.tensor || node.operands != store.indices);
  });
}

// The store then writes the other elements too, each with the bytes that it has.
void move_condition_into_value(Program& program, Store& store) {
  const NodeId old = program.add({.op = Op::Load,
                                  .type = program[store.value].type,
                                  .value = store.tensor,
                                  .operands = store.indices,
                                  .span = store.span});
  store.value = program.apply(Op::Select, {store.condition, store.value, old}, store.span);
  store.condition = program.boolean(true);
}

}  // namespace

void stage_updates(Program& program) {
  for (size_t i = 0, count = program.stores.size(); i < count; ++i) {
    Store store = program.stores[i];
    // Nothing reads the tensor of a scatter, so it needn't wait for anything.
    if (program.tensors[store.tensor].role != Role::InOut || is_scatter(program, store)) continue;
    if (reads_around(program, store, store.condition)) move_condition_into_value(program, store);
    if (!reads_around(program, store, store.value)) continue;
    const std::string name = "new_" + program.tensors[store.tensor].name;
    const TensorId staged = add_temporary(program, name, store.variables, store.value);
    store.value = read_temporary(program, staged, store.indices, store.value);
    program.stores[i] = std::move(store);
  }
}

}  // namespace isobit::codegen::plan
