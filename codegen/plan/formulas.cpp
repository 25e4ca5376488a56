#include "codegen/plan/formulas.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

namespace isobit::codegen::plan {

bool is_formula_of_codes(const Program& program, NodeId value, std::optional<VarId> k) {
  const language::Type type = program[value].type;
  if (type.kind != language::Type::Element || size_of(type.dtype) != 2) return false;
  std::vector<NodeId> bodies{value};
  for (std::set<int64_t> followed; !bodies.empty();) {
    const std::vector<NodeId> nodes = language::reachable(program, std::exchange(bodies, {}));
    for (const NodeId id : nodes) {
      const language::Node& node = program[id];
      if (node.op == Op::Let && followed.insert(node.value).second) {
        bodies.push_back(program.lets[node.value].body);
      }
    }
    const auto is_code = [&](NodeId id) {
      if (program[id].op != Op::Load || (k && !program.depends_on(id, *k))) return false;
      const language::Tensor& tensor = program.tensors[program[id].value];
      return tensor.role == Role::Input && !tensor.is_index && tensor.shape.size() > 1 &&
             (class_of(tensor.dtype) != DTypeClass::Float || is_float8(tensor.dtype));
    };
    if (std::ranges::any_of(nodes, is_code)) return true;
  }
  return false;
}

std::set<TensorId> tensors_read_by(const Program& program, NodeId formula) {
  std::set<TensorId> tensors;
  for (const NodeId id : nodes_of(program, formula)) {
    if (program[id].op == Op::Load) tensors.insert(static_cast<TensorId>(program[id].value));
  }
  return tensors;
}

std::optional<NodeId> grouping_load(const Program& program, NodeId formula, VarId k, VarId column,
                                    std::span<const VarId> rows) {
  const auto uses_row = [&](NodeId id) {
    return std::ranges::any_of(rows, [&](VarId row) { return program.depends_on(id, row); });
  };
  // Rows whose group is out of range share their weights, so every Load must be out of range for
  // the same rows. Each choice is therefore an index together with the size of its axis.
  using Choice = std::vector<std::pair<NodeId, NodeId>>;
  std::set<Choice> choices;
  std::map<int64_t, NodeId> found;  // By tensor.
  std::set<NodeId, std::greater<>> pending{formula};
  for (const NodeId id : pending) {
    const language::Node& node = program[id];
    if (!uses_row(id) && uses_row(formula)) continue;
    if (node.op == Op::Var && uses_row(id)) return std::nullopt;
    if (node.op != Op::Load) {
      pending.insert(node.operands.begin(),
                     node.op == Op::Decoded ? node.operands.begin() + 1 : node.operands.end());
      continue;
    }
    Choice choice;
    bool is_plain = true;
    for (size_t axis = 0; axis < node.operands.size(); ++axis) {
      const NodeId index = node.operands[axis];
      if (!uses_row(index)) continue;
      if (program.depends_on(index, k) || program.depends_on(index, column)) {
        pending.insert(index);
        is_plain = false;
      } else {
        choice.emplace_back(index, program.tensors[node.value].shape[axis]);
      }
    }
    if (!choice.empty()) choices.insert(std::move(choice));
    if (is_plain) found.emplace(node.value, id);
  }
  if (choices.size() > 1 || found.empty()) return std::nullopt;
  return found.begin()->second;
}

}  // namespace isobit::codegen::plan
