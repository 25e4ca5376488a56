#include <algorithm>
#include <tuple>

#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"
#include "codegen/plan/passes.h"
#include "language/fold.h"

namespace isobit::codegen::plan {
namespace {

using language::Node;
using language::Type;

// Every place outside the graph that names a node.
std::vector<NodeId*> roots_in(Program& program) {
  std::vector<NodeId*> roots;
  for (language::Tensor& tensor : program.tensors) {
    for (NodeId& extent : tensor.shape) roots.push_back(&extent);
  }
  for (language::Variable& variable : program.variables) {
    if (variable.extent) roots.push_back(&*variable.extent);
  }
  for (language::Requirement& each : program.requirements) roots.push_back(&each.condition);
  for (language::Let& let : program.lets) roots.push_back(&let.body);
  for (Store& store : program.stores) {
    for (NodeId& index : store.indices) roots.push_back(&index);
    roots.insert(roots.end(), {&store.condition, &store.value});
  }
  return roots;
}

bool is_integer_arithmetic(const Node& node) {
  return is_arithmetic(node.op) && node.type.kind == Type::Int;
}

// Index arithmetic reads no data, or ends up in an index. The rest, such as a hash or the bits of a
// float, is left as it was written, for multiplying it out would only add work.
std::vector<bool> find_index_arithmetic(const Program& program, std::span<const NodeId> nodes) {
  std::vector<bool> is_index(program.node_count());
  for (const NodeId id : nodes) {
    const Node& node = program[id];
    is_index[id] = node.op != Op::Load && node.op != Op::Let && node.op != Op::Carried &&
                   !is_reduction(node.op) &&
                   std::ranges::all_of(node.operands, [&](NodeId it) { return is_index[it]; });
  }
  for (const Store& store : program.stores) {
    for (const NodeId index : store.indices) is_index[index] = true;
  }
  for (auto id = nodes.rbegin(); id != nodes.rend(); ++id) {
    const Node& node = program[*id];
    const bool takes_indices = node.op == Op::Load || node.op == Op::Let;
    if (!takes_indices && !(is_index[*id] && is_integer_arithmetic(node))) continue;
    for (const NodeId operand : node.operands) is_index[operand] = true;
  }
  return is_index;
}

// Adds Int arithmetic to a program, in the one spelling that its form has.
class Speller {
 public:
  explicit Speller(Program& program) : program_(program) {}

  // The operands are spelt already.
  NodeId add(Node node) {
    span_ = node.span;
    const bool commutes = node.op == Op::And || node.op == Op::Or || node.op == Op::Xor ||
                          node.op == Op::Min || node.op == Op::Max || node.op == Op::Equal;
    if (commutes && precedes(node.operands[1], node.operands[0])) {
      std::swap(node.operands[0], node.operands[1]);
    }
    const NodeId id = node.op == Op::Mul ? product(node.operands[0], node.operands[1])
                                         : program_.add(std::move(node));
    if (program_[id].type.kind != Type::Int) return id;
    if (const auto quotient = as_quotient(program_, id)) return divide(Op::Div, *quotient);
    if (const auto remainder = as_remainder(program_, id)) return divide(Op::Mod, *remainder);
    return spell(form_of(program_, id));
  }

 private:
  NodeId apply(Op op, NodeId a, NodeId b) { return program_.apply(op, {a, b}, span_); }

  NodeId divide(Op op, Division division) {
    return apply(op, division.dividend, program_.integer(division.divisor));
  }

  // Constant factors move to the outside, where the form sees them.
  NodeId product(NodeId a, NodeId b) {
    int64_t factor = 1;
    for (NodeId* side : {&a, &b}) {
      const IndexForm form = form_of(program_, *side);
      if (form.constant != 0 || form.terms.size() != 1) continue;
      *side = form.terms.begin()->first;
      factor = language::apply_integer(Op::Mul, factor, form.terms.begin()->second);
    }
    if (precedes(b, a)) std::swap(a, b);
    return apply(Op::Mul, program_.integer(factor), apply(Op::Mul, a, b));
  }

  // An order that doesn't depend on how the nodes are numbered. Inner loops have later variables,
  // so the start of a sum can be computed outside them. Constants come last.
  bool precedes(NodeId a, NodeId b) const {
    const auto key = [&](NodeId id) {
      const Node& node = program_[id];
      const std::vector<VarId>& free = program_.free_variables(id);
      return std::tuple(node.op == Op::Const, free.empty() ? -1 : free.back(), node.op, node.value,
                        node.type.kind, node.type.dtype, node.checked, node.operands.size());
    };
    while (a != b && key(a) == key(b)) {
      const auto [left, right] = std::ranges::mismatch(program_[a].operands, program_[b].operands);
      std::tie(a, b) = std::pair(*left, *right);
    }
    return key(a) < key(b);
  }

  // As in 128*b + k - 1. The constant leads only where a negative term would: 95 - d.
  NodeId spell(const IndexForm& form) {
    std::vector<std::pair<NodeId, int64_t>> terms(form.terms.begin(), form.terms.end());
    std::ranges::sort(terms, [&](auto a, auto b) { return precedes(a.first, b.first); });
    const bool constant_leads = !terms.empty() && terms.front().second < 0;
    NodeId sum = program_.integer(constant_leads ? form.constant : 0);
    for (const auto& [atom, coefficient] : terms) {
      const NodeId factor = program_.integer(language::apply_integer(Op::Abs, coefficient, 0));
      sum = apply(coefficient < 0 ? Op::Sub : Op::Add, sum, apply(Op::Mul, factor, atom));
    }
    return constant_leads ? sum : apply(Op::Add, sum, program_.integer(form.constant));
  }

  Program& program_;
  language::Span span_;
};

// y[i + 1 - 1] is a scatter, and i may have another range than the axis. Only a store that covers
// its tensor may look like a plain one.
void keep_scatter(Program& program, Store& store) {
  const auto covers = [&](VarId variable, NodeId size) {
    return program.variables[variable].extent == size;
  };
  if (is_scatter(program, store) ||
      std::ranges::equal(store.variables, program.tensors[store.tensor].shape, covers)) {
    return;
  }
  store.indices[0] = program.apply(Op::Max, {store.indices[0], program.integer(0)});
}

}  // namespace

// Later passes take nodes in the order of their numbers. So all are numbered afresh, and an index
// that had to be respelt moves none of its users.
void spell_indices_alike(Program& program) {
  const Program written = program;
  const std::vector<NodeId*> roots = roots_in(program);
  std::vector<NodeId> nodes;
  nodes.reserve(roots.size());
  for (const NodeId* root : roots) nodes.push_back(*root);
  nodes = language::reachable(written, nodes);
  const std::vector<bool> is_index = find_index_arithmetic(written, nodes);

  program.clear_nodes();
  Speller speller(program);
  std::vector<NodeId> copies(written.node_count());
  for (const NodeId id : nodes) {
    Node node = written[id];
    for (NodeId& operand : node.operands) operand = copies[operand];
    const bool compares = node.op == Op::Equal && program[node.operands[0]].type.kind == Type::Int;
    const bool respells = is_index[id] && (is_integer_arithmetic(node) || compares);
    copies[id] = respells ? speller.add(std::move(node)) : program.add(std::move(node));
  }
  for (NodeId* root : roots) *root = copies[*root];
  for (Store& store : program.stores) keep_scatter(program, store);
}

}  // namespace isobit::codegen::plan
