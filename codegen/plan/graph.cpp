#include "codegen/plan/graph.h"

#include <algorithm>
#include <unordered_map>

#include "codegen/plan/block_folds.h"
#include "codegen/plan/index_form.h"
#include "isobit/tensor.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

using language::Node;
using language::Type;

constexpr int64_t kLargeSize = 4096;

// The store's variables over which the node repeats, unless it depends on a reduction's.
std::optional<std::span<const VarId>> loops_around(const Program& program, const Store& store,
                                                   NodeId id) {
  const std::span<const VarId> all = store.variables;
  for (const VarId variable : program.free_variables(id)) {
    if (std::ranges::count(all, variable) == 0) return std::nullopt;
  }
  const bool per_row = !all.empty() && !program.depends_on(id, all.back());
  return per_row ? all.first(all.size() - 1) : all;
}

std::string unused_name(const Program& program, const std::string& wish) {
  std::string name = wish;
  const auto taken = [&](const language::Tensor& tensor) { return tensor.name == name; };
  for (int suffix = 2; std::ranges::any_of(program.tensors, taken); ++suffix) {
    name = fmt::format("{}_{}", wish, suffix);
  }
  return name;
}

NodeId as_element(Program& program, NodeId value) {
  const Type type = program[value].type;
  if (type.kind == Type::Element) return value;
  DType dtype = type.kind == Type::Int ? DType::I64 : DType::F32;
  if (type.kind == Type::Bool) {
    dtype = DType::U8;
    value = program.apply(Op::Select, {value, program.integer(1), program.integer(0)});
  }
  return program.add({.op = Op::Narrow,
                      .type = {Type::Element, dtype},
                      .operands = {value},
                      .span = program[value].span});
}

}  // namespace

std::vector<NodeId> nodes_of(const Program& program, const Store& store) {
  return language::reachable(program, roots_of(store));
}

std::vector<NodeId> nodes_of(const Program& program, NodeId root) {
  return language::reachable(program, {&root, 1});
}

bool has_dot(const Program& program, const Store& store) {
  return std::ranges::any_of(nodes_of(program, store),
                             [&](NodeId id) { return program[id].op == Op::Dot; });
}

bool reads_memory(const Program& program, std::span<const NodeId> roots) {
  return std::ranges::any_of(language::reachable(program, roots),
                             [&](NodeId id) { return program[id].op == Op::Load; });
}

bool loads_temporary(const Program& program, NodeId id) {
  return program[id].op == Op::Load && program.tensors[program[id].value].role == Role::Temporary;
}

std::optional<NodeId> column_block(const Program& program, const Store& store, NodeId value) {
  constexpr int64_t kVector = 8;
  if (store.variables.empty() || is_scatter(program, store)) return std::nullopt;
  const NodeId column = store.indices.back();
  std::vector<NodeId> users = nodes_of(program, value);
  std::erase_if(users,
                [&](NodeId id) { return std::ranges::count(program[id].operands, column) == 0; });
  const auto quotient = users.size() == 1 ? as_quotient(program, users[0]) : std::nullopt;
  return quotient && quotient->divisor % kVector == 0 ? std::optional(users[0]) : std::nullopt;
}

Store rewrite(Program& program, Store store, const Edit& edit) {
  std::unordered_map<NodeId, NodeId> replaced;
  for (const NodeId id : nodes_of(program, store)) {
    Node node = program[id];
    for (NodeId& operand : node.operands) operand = replaced.at(operand);
    const bool unchanged = node.operands == program[id].operands;
    replaced[id] = edit(id, unchanged ? id : program.add(std::move(node)));
  }
  for (NodeId& index : store.indices) index = replaced.at(index);
  store.condition = replaced.at(store.condition);
  store.value = replaced.at(store.value);
  return store;
}

NodeId rename(Program& program, NodeId root, std::span<const VarId> from,
              std::span<const VarId> to) {
  std::unordered_map<VarId, NodeId> values;
  for (size_t i = 0; i < from.size(); ++i) {
    if (from[i] != to[i]) values[from[i]] = program.variable(to[i]);
  }
  return substitute(program, root, values);
}

bool same_extents(const Program& program, std::span<const VarId> left,
                  std::span<const VarId> right) {
  return std::ranges::equal(left, right, [&](VarId a, VarId b) {
    return program.variables[a].extent == program.variables[b].extent;
  });
}

double volume(const Program& program, std::span<const VarId> variables) {
  const std::vector<int64_t> dyn(program.dyn_sizes.size(), kLargeSize);
  double points = 1;
  for (const VarId variable : variables) {
    const int64_t extent = program.evaluate(*program.variables[variable].extent, dyn);
    points *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  return points;
}

Sites find_sites(const Program& program, const Store& store) {
  Sites sites;
  for (const NodeId root : roots_of(store)) sites[root] = {volume(program, store.variables)};
  // Operands have lower ids, so the walk reaches a node after all of its users.
  for (auto& [id, site] : sites) {
    const Node& node = program[id];
    const bool reduces = is_reduction(node.op);
    if (reduces || node.op == Op::Let) {
      const auto loops = loops_around(program, store, id);
      if (loops) site.evaluations = volume(program, *loops);
    }
    const auto variable = static_cast<VarId>(node.value);
    const double terms = reduces ? volume(program, {&variable, 1}) : 1;
    for (const NodeId operand : node.operands) {
      Site& inner = sites[operand];
      inner.evaluations = std::max(inner.evaluations, site.evaluations * terms);
      inner.in_reduction |= site.in_reduction || reduces;
      inner.is_dot_operand |= node.op == Op::Dot;
    }
    if (const auto dot = block_dot(program, id)) {
      for (const NodeId operand : program[*dot].operands) {
        sites[unmasked(program, operand)].is_dot_operand = true;
      }
    }
  }
  std::erase_if(sites, [&](const auto& entry) {
    const Op op = program[entry.first].op;
    return !is_reduction(op) && op != Op::Let;
  });
  return sites;
}

TensorId add_temporary(Program& program, const std::string& name,
                       const std::vector<VarId>& variables, NodeId value) {
  const language::Span span = program[value].span;
  if (variables.size() > kMaxRank) {
    fail_at(*program.source, span,
            fmt::format("this value has to be stored, and varies with {} indices; the limit is {}",
                        variables.size(), kMaxRank),
            "merge some of the axes");
  }
  const NodeId element = as_element(program, value);
  language::Tensor tensor{.name = unused_name(program, name),
                          .dtype = program[element].type.dtype,
                          .role = Role::Temporary};
  for (const VarId variable : variables) {
    tensor.shape.push_back(*program.variables[variable].extent);
  }
  const auto id = static_cast<TensorId>(program.tensors.size());
  program.tensors.push_back(std::move(tensor));
  program.stores.push_back({.tensor = id,
                            .variables = variables,
                            .indices = variable_nodes(program, variables),
                            .condition = program.boolean(true),
                            .value = element,
                            .span = span});
  return id;
}

NodeId read_temporary(Program& program, TensorId tensor, std::vector<NodeId> indices,
                      NodeId original) {
  const Type type = program[original].type;
  const language::Span span = program[original].span;
  const NodeId load = program.add({.op = Op::Load,
                                   .type = {Type::Element, program.tensors[tensor].dtype},
                                   .value = tensor,
                                   .operands = std::move(indices),
                                   .span = span});
  if (type.kind == Type::Element) return load;
  const NodeId number = program.apply(Op::Widen, {load}, span);
  if (type.kind != Type::Bool) return number;
  return program.apply(Op::Equal, {number, program.integer(1)}, span);
}

std::vector<NodeId> variable_nodes(Program& program, std::span<const VarId> variables) {
  std::vector<NodeId> nodes;
  nodes.reserve(variables.size());
  for (const VarId variable : variables) nodes.push_back(program.variable(variable));
  return nodes;
}

}  // namespace isobit::codegen::plan
