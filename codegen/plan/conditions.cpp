#include "codegen/plan/conditions.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "codegen/plan/passes.h"

namespace isobit::codegen::plan {

// The language's `a and b` is Select(a, b, false).
bool is_conjunction(const Program& program, NodeId id) {
  const language::Node& node = program[id];
  return node.op == Op::And || (node.op == Op::Select && program.constant(node.operands[2]) == 0);
}

namespace {

Guards with(const Program& program, Guards guards, NodeId condition) {
  std::set<NodeId, std::greater<>> parts{condition};
  for (const NodeId part : parts) {
    if (is_conjunction(program, part)) {
      parts.insert({program[part].operands[0], program[part].operands[1]});
    } else {
      guards.insert(part);
    }
  }
  return guards;
}

Guards guards_of_operand(Program& program, NodeId id, size_t position, const Guards& guards) {
  const Op op = program[id].op;
  if (!is_conditional(op) || position == 0) return guards;
  const NodeId condition = program[id].operands[0];
  const bool otherwise = op == Op::Select && position == 2;
  return with(program, guards, otherwise ? program.apply(Op::Not, {condition}) : condition);
}

// A guard that needs a reduction or a temporary may cost more than it saves, or not be ready.
bool is_cheap(const Program& program, NodeId guard) {
  return std::ranges::none_of(nodes_of(program, guard), [&](NodeId id) {
    return is_reduction(program[id].op) || loads_temporary(program, id);
  });
}

// The guards of a load, as far as they can be said in the variables of the store that it reads.
NodeId condition_for(Program& program, const Store& producer, NodeId load, const Guards& guards) {
  std::unordered_map<VarId, NodeId> renamed;
  for (size_t axis = 0; axis < producer.indices.size(); ++axis) {
    const language::Node& index = program[program[load].operands[axis]];
    if (index.op == Op::Var) renamed.emplace(index.value, producer.indices[axis]);
  }
  NodeId condition = program.boolean(true);
  for (const NodeId guard : guards) {
    const bool expressible = std::ranges::all_of(
        program.free_variables(guard), [&](VarId variable) { return renamed.contains(variable); });
    if (expressible && is_cheap(program, guard)) {
      condition = program.apply(Op::And, {condition, substitute(program, guard, renamed)});
    }
  }
  return condition;
}

}  // namespace

std::map<NodeId, Guards, std::greater<>> find_guards(Program& program, const Store& store) {
  std::map<NodeId, Guards, std::greater<>> found;
  const auto reach = [&](NodeId id, const Guards& guards) {
    const auto [entry, first] = found.try_emplace(id, guards);
    if (!first) std::erase_if(entry->second, [&](NodeId guard) { return !guards.contains(guard); });
  };
  const Guards stored = with(program, {}, store.condition);
  reach(store.condition, {});
  reach(store.value, stored);
  for (const NodeId index : store.indices) reach(index, stored);
  // Operands have lower ids, so the walk reaches a node after all of its users.
  for (const auto& [id, guards] : found) {
    for (size_t i = 0; i < program[id].operands.size(); ++i) {
      const NodeId operand = program[id].operands[i];
      reach(operand, guards_of_operand(program, id, i, guards));
    }
  }
  return found;
}

void restrict_temporaries(Program& program) {
  std::unordered_map<TensorId, std::set<NodeId>> needed_where;
  // Readers come later than what they read, so their own conditions are final by then.
  for (auto store = program.stores.rbegin(); store != program.stores.rend(); ++store) {
    if (program.tensors[store->tensor].role == Role::Temporary) {
      store->condition = program.boolean(false);
      for (const NodeId use : needed_where[store->tensor]) {
        store->condition = program.apply(Op::Or, {store->condition, use});
      }
    }
    for (const auto& [id, guards] : find_guards(program, *store)) {
      if (!loads_temporary(program, id)) continue;
      const auto tensor = static_cast<TensorId>(program[id].value);
      const Store& producer = *std::ranges::find(program.stores, tensor, &Store::tensor);
      needed_where[tensor].insert(condition_for(program, producer, id, guards));
    }
  }
}

}  // namespace isobit::codegen::plan
