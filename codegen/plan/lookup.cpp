#include "codegen/plan/lookup.h"

#include <algorithm>

namespace isobit::codegen::plan {
namespace {

// For each node whose only uses are as a checked index on axes of one extent, that extent.
std::map<NodeId, NodeId> find_pure_indices(const Program& program, NodeId value) {
  constexpr NodeId kOtherUse = -1;
  std::map<NodeId, NodeId> extents;
  for (const NodeId id : nodes_of(program, value)) {
    const language::Node& node = program[id];
    if (node.op == Op::Decoded) continue;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const bool checked = node.op == Op::Load && (node.checked >> i & 1) != 0;
      const NodeId extent = checked ? program.tensors[node.value].shape[i] : kOtherUse;
      NodeId& known = extents.try_emplace(node.operands[i], extent).first->second;
      if (known != extent) known = kOtherUse;
    }
  }
  std::erase_if(extents, [](const auto& entry) { return entry.second == kOtherUse; });
  return extents;
}

NodeId in_range_or_last(Program& program, NodeId index, NodeId extent) {
  const NodeId negative = program.apply(Op::Less, {index, program.integer(0)});
  return program.apply(Op::Select, {negative, extent, program.apply(Op::Min, {index, extent})});
}

}  // namespace

std::optional<Lookup> as_lookup(Program& program, NodeId value) {
  for (const auto& [index, extent] : find_pure_indices(program, value)) {
    const std::vector<VarId> hidden = program.free_variables(index);
    const auto is_free = [&](NodeId root) {
      return [&, root](VarId variable) { return program.depends_on(root, variable); };
    };
    // An index that varies within one of the value's own reductions can't leave it.
    if (!std::ranges::all_of(hidden, is_free(value))) continue;
    const VarId variable =
        program.add_variable({"slice", program.apply(Op::Add, {extent, program.integer(1)})});
    const Store holder{.condition = program.boolean(true), .value = value};
    const NodeId table = rewrite(program, holder, [&, old_index = index](NodeId old, NodeId id) {
                           return old == old_index ? program.variable(variable) : id;
                         }).value;
    if (std::ranges::none_of(hidden, is_free(table)) &&
        volume(program, {&variable, 1}) < volume(program, hidden)) {
      return Lookup{table, variable, in_range_or_last(program, index, extent)};
    }
  }
  return std::nullopt;
}

}  // namespace isobit::codegen::plan
