#include "language/ir.h"

#include <algorithm>

#include "language/fold.h"
#include "language/loops.h"
#include "support/error.h"

namespace isobit::language {
namespace {

uint64_t hash_of(const Node& node) {
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) { hash = (hash ^ (hash >> 29) ^ word) * 0x9e3779b97f4a7c15; };
  mix(static_cast<uint64_t>(node.op));
  mix(node.type.kind);
  mix(node.value);
  for (const NodeId operand : node.operands) mix(operand);
  return hash;
}

bool same(const Node& a, const Node& b) {
  return a.op == b.op && a.type == b.type && a.value == b.value && a.operands == b.operands &&
         a.checked == b.checked;
}

Type result_type(const Program& program, Op op, const std::vector<NodeId>& operands) {
  switch (op) {
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal:
      return {Type::Bool};
    case Op::ToFloat:
    case Op::FromBits:
      return {Type::Float};
    case Op::ToInt:
    case Op::Bits:
      return {Type::Int};
    case Op::Exp2:
      return {Type::Element, DType::BF16};
    case Op::Widen:
      return {class_of(program[operands[0]].type.dtype) == DTypeClass::Float ? Type::Float
                                                                             : Type::Int};
    default:
      ISOBIT_ASSERT(is_arithmetic(op));
      return program[operands.back()].type;
  }
}

}  // namespace

NodeId Program::add(Node node) {
  if (const auto folded = fold(*this, node)) return *folded;
  const uint64_t hash = hash_of(node);
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    if (same(nodes_[entry->second], node)) return entry->second;
  }

  std::vector<VarId> free;
  if (node.op == Op::Var || node.op == Op::Carried) free.push_back(static_cast<VarId>(node.value));
  for (const NodeId operand : node.operands) {
    free.insert(free.end(), free_[operand].begin(), free_[operand].end());
  }
  std::ranges::sort(free);
  free.erase(std::unique(free.begin(), free.end()), free.end());
  for (const VarId bound : bound_variables(*this, node)) std::erase(free, bound);

  const NodeId id = node_count();
  nodes_.push_back(std::move(node));
  free_.push_back(std::move(free));
  by_hash_.emplace(hash, id);
  return id;
}

NodeId Program::integer(int64_t value) { return add({Op::Const, {Type::Int}, value}); }

NodeId Program::boolean(bool value) { return add({Op::Const, {Type::Bool}, value}); }

NodeId Program::variable(VarId id) { return add({Op::Var, {Type::Int}, id}); }

void Program::clear_nodes() {
  nodes_.clear();
  free_.clear();
  by_hash_.clear();
}

VarId Program::add_variable(Variable variable) {
  variables.push_back(std::move(variable));
  return static_cast<VarId>(variables.size()) - 1;
}

NodeId Program::apply(Op op, std::vector<NodeId> operands, Span span) {
  const Type type = result_type(*this, op, operands);
  return add({.op = op, .type = type, .operands = std::move(operands), .span = span});
}

std::optional<int64_t> Program::constant(NodeId id) const {
  const Node& node = nodes_[id];
  const bool integral = node.type.kind == Type::Int || node.type.kind == Type::Bool;
  if (node.op != Op::Const || !integral) return std::nullopt;
  return node.value;
}

int64_t Program::evaluate(NodeId extent, std::span<const int64_t> dyn) const {
  const Node& node = nodes_[extent];
  if (node.op == Op::Const) return node.value;
  if (node.op == Op::Size) return dyn[node.value];
  ISOBIT_ASSERT(is_arithmetic(node.op));
  const int64_t first = evaluate(node.operands[0], dyn);
  if (node.op == Op::Select) return evaluate(node.operands[first != 0 ? 1 : 2], dyn);
  return apply_integer(node.op, first,
                       node.operands.size() > 1 ? evaluate(node.operands[1], dyn) : 0);
}

bool Program::depends_on(NodeId id, VarId variable) const {
  return std::ranges::binary_search(free_[id], variable);
}

bool Program::is_variable(NodeId id, VarId variable) const {
  return nodes_[id].op == Op::Var && nodes_[id].value == variable;
}

bool is_scatter(const Program& program, const Store& store) {
  return !std::ranges::equal(store.indices, store.variables, [&](NodeId index, VarId variable) {
    return program.is_variable(index, variable);
  });
}

bool is_masked(const Program& program, const Node& node) {
  if (node.op != Op::Select) return false;
  const Node& otherwise = program[node.operands[2]];
  return otherwise.op == Op::Const && otherwise.value == 0;
}

std::vector<NodeId> reachable(const Program& program, std::span<const NodeId> roots) {
  std::vector<bool> seen(program.node_count());
  std::vector<NodeId> found;
  const auto visit = [&](NodeId id) {
    if (!seen[id]) found.push_back(id);
    seen[id] = true;
  };
  for (const NodeId root : roots) visit(root);
  size_t next = 0;
  while (next < found.size()) {
    for (const NodeId operand : program[found[next++]].operands) visit(operand);
  }
  std::ranges::sort(found);
  return found;
}

std::vector<NodeId> roots_of(const Store& store) {
  std::vector<NodeId> roots{store.condition};
  roots.insert(roots.end(), store.indices.begin(), store.indices.end());
  roots.push_back(store.value);
  return roots;
}

std::vector<NodeId> loads_of(const Program& program, const Store& store,
                             std::optional<TensorId> tensor) {
  std::vector<NodeId> loads = reachable(program, roots_of(store));
  std::erase_if(loads, [&](NodeId id) {
    return program[id].op != Op::Load || (tensor && program[id].value != *tensor);
  });
  return loads;
}

NodeId substitute(Program& program, NodeId root, const std::unordered_map<VarId, NodeId>& values) {
  std::unordered_map<VarId, NodeId> replacements = values;
  const auto changes = [&](NodeId id) {
    return std::ranges::any_of(program.free_variables(id),
                               [&](VarId variable) { return replacements.contains(variable); });
  };
  const std::vector<NodeId> nodes = reachable(program, {&root, 1});

  // Outermost first, since renaming one reduction's variable changes those inside it.
  for (auto id = nodes.rbegin(); id != nodes.rend(); ++id) {
    if (!is_reduction(program[*id].op) || !changes(*id)) continue;
    for (const VarId bound : bound_variables(program, program[*id])) {
      replacements[bound] = program.variable(program.add_variable(program.variables[bound]));
    }
  }

  std::unordered_map<NodeId, NodeId> rebuilt;
  for (const NodeId id : nodes) {
    if (!changes(id)) {
      rebuilt[id] = id;
    } else if (program[id].op == Op::Var) {
      rebuilt[id] = replacements.at(static_cast<VarId>(program[id].value));
    } else {
      Node node = program[id];
      for (NodeId& operand : node.operands) operand = rebuilt.at(operand);
      if (is_reduction(node.op) || node.op == Op::Carried) {
        node.value = program[replacements.at(static_cast<VarId>(node.value))].value;
      }
      rebuilt[id] = program.add(std::move(node));
    }
  }
  return rebuilt.at(root);
}

}  // namespace isobit::language
