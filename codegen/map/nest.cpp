#include "codegen/map/nest.h"

#include <algorithm>
#include <unordered_set>

#include "codegen/plan/index_form.h"
#include "language/loops.h"
#include "support/error.h"

namespace isobit::codegen::map {

using language::NodeId;
using language::Op;
using language::VarId;

bool jumps_with(const language::Program& program, std::span<const NodeId> indices, VarId variable) {
  if (indices.empty()) return false;
  const auto varies = [&](NodeId id) { return program.depends_on(id, variable); };
  if (std::ranges::any_of(indices.first(indices.size() - 1), varies)) return true;
  if (const auto step = plan::coefficient_of(program, indices.back(), variable)) {
    return *step < -kMaxInterleave || *step > kMaxInterleave;
  }
  // The variable is inside an atom, as in 8 * (i / 2).
  const auto is_large = [&](NodeId id) {
    return !varies(id) && program.constant(id).value_or(kMaxInterleave + 1) > kMaxInterleave;
  };
  return std::ranges::any_of(language::reachable(program, indices.last(1)), [&](NodeId id) {
    const language::Node& node = program[id];
    return varies(id) && (node.op == Op::Load ||
                          (node.op == Op::Mul && std::ranges::any_of(node.operands, is_large)));
  });
}

Nest::Nest(const language::Program& program, const language::Store& store, bool has_column,
           std::optional<language::Store> rider)
    : program_(program), rider_(std::move(rider)), scopes_{{}, {.parent = kRow}} {
  for (const VarId variable : store.variables) binders_[variable] = kRow;
  if (has_column) {
    scopes_[kColumn].variable = store.variables.back();
    binders_[store.variables.back()] = kColumn;
  }
  use_roots(store, kColumn);
  if (rider_) use_roots(*rider_, kRow);
  // Users have higher numbers than their operands, so each guard is complete before it is passed
  // on.
  const std::vector<NodeId> nodes = language::reachable(program, roots_);
  std::for_each(nodes.rbegin(), nodes.rend(), [&](NodeId id) { place_operands(id); });
  put_in_order(roots_);
}

void Nest::use_roots(const language::Store& store, int scope) {
  const std::vector<NodeId> roots = roots_of(store);
  use(store.condition, {}, scope);
  for (const NodeId root : std::span(roots).subspan(1)) {
    use(root, {}, scope, Literal{store.condition});
  }
  roots_.insert(roots_.end(), roots.begin(), roots.end());
}

NodeId Nest::extent(int scope) const {
  return program_.variables[scopes_[scope].variable.value()].extent.value();
}

std::vector<Literal> Nest::conjuncts(Literal literal) const {
  std::vector<Literal> found;
  std::vector<Literal> open{literal};
  std::unordered_set<int64_t> seen;
  while (!open.empty()) {
    const auto [id, holds] = open.back();
    open.pop_back();
    if (!seen.insert(int64_t{2} * id + holds).second) continue;
    const language::Node& node = program_[id];
    if (node.op == Op::Not) {
      open.push_back({node.operands[0], !holds});
    } else if (node.op == (holds ? Op::And : Op::Or)) {
      for (const NodeId operand : node.operands) open.push_back({operand, holds});
    } else if (program_.constant(id) != holds) {
      found.push_back({id, holds});
    }
  }
  return found;
}

// A scope is made after those that enclose it, so the innermost has the highest number.
int Nest::scope_of(NodeId node) const {
  int scope = kRow;
  for (const VarId variable : program_.free_variables(node)) {
    scope = std::max(scope, binders_.at(variable));
  }
  return scope;
}

bool Nest::encloses(int outer, int inner) const {
  while (inner > outer) inner = scopes_[inner].parent;
  return inner == outer;
}

void Nest::use(NodeId node, Guard guard, int from, std::optional<Literal> under) {
  std::vector<Literal>& literals = guard.literals;
  if (under) {
    std::ranges::copy(conjuncts(*under), std::back_inserter(literals));
    std::ranges::sort(literals);
    literals.erase(std::unique(literals.begin(), literals.end()), literals.end());
  }
  const int scope = scope_of(node);
  const auto is_unknown = [&](Literal it) { return !encloses(scope_of(it.condition), scope); };
  if (std::erase_if(literals, is_unknown) > 0) guard.exact = false;
  for (; from > scope; from = scopes_[from].parent) guard.exact &= !scopes_[from].may_be_empty;

  const auto [entry, is_first] = placements_.try_emplace(node, Placement{scope, 0, 0, guard});
  if (is_first) return;
  const Guard& earlier = entry->second.guard;
  Guard common;
  std::ranges::set_intersection(earlier.literals, literals, std::back_inserter(common.literals));
  common.exact = (earlier.exact && earlier.literals == common.literals) ||
                 (guard.exact && literals == common.literals);
  entry->second.guard = std::move(common);
}

void Nest::place_operands(NodeId id) {
  const language::Node& node = program_[id];
  ISOBIT_ASSERT(node.op != Op::Let && node.op != Op::Dot);
  const Placement here = placements_.at(id);
  scopes_[here.scope].nodes.push_back(id);
  if (is_reduction(node.op)) {
    const int inner = scope_count();
    const auto variable = static_cast<VarId>(node.value);
    for (const VarId bound : bound_variables(program_, node)) {
      ISOBIT_ASSERT(binders_.emplace(bound, inner).second);
    }
    scopes_.push_back({here.scope, variable});
    scopes_[inner].may_be_empty = program_.constant(extent(inner)).value_or(0) <= 0;
    scopes_[here.scope].reductions.push_back(inner);
    if (node.op == Op::Loop) {
      scopes_[inner].may_be_empty = true;
      for (const NodeId operand : node.operands) use(operand, here.guard, inner);
      return;
    }
    use(node.operands[0], here.guard, inner);
    for (const NodeId term : std::span(node.operands).subspan(1)) {
      use(term, here.guard, inner, Literal{node.operands[0]});
    }
  } else if (node.op == Op::Select) {
    use(node.operands[0], here.guard, here.scope);
    use(node.operands[1], here.guard, here.scope, Literal{node.operands[0], true});
    use(node.operands[2], here.guard, here.scope, Literal{node.operands[0], false});
  } else {
    for (const NodeId operand : node.operands) use(operand, here.guard, here.scope);
  }
}

std::vector<NodeId> Nest::dependencies(NodeId id) const {
  std::vector<NodeId> nodes = program_[id].operands;
  if (program_[id].op != Op::Load && program_[id].op != Op::Loop) return nodes;
  for (const Literal literal : placements_.at(id).guard.literals)
    nodes.push_back(literal.condition);
  return nodes;
}

// Depth first, with a stack of its own: a kernel's chain of operations may be very long.
void Nest::put_in_order(const std::vector<NodeId>& roots) {
  std::vector<NodeId> finished;
  std::unordered_set<NodeId> entered;
  std::vector<std::pair<NodeId, bool>> stack;
  stack.reserve(roots.size());
  for (const NodeId root : roots) stack.emplace_back(root, false);
  while (!stack.empty()) {
    const auto [id, is_leaving] = stack.back();
    stack.pop_back();
    if (is_leaving) {
      int& phase = placements_.at(id).phase;
      for (const NodeId needed : dependencies(id)) {
        const int wait = program_[needed].op == Op::Load ? 1 : 0;
        phase = std::max(phase, placements_.at(needed).phase + wait);
      }
      // A reduction then comes after every load that doesn't need its result.
      if (is_reduction(program_[id].op)) ++phase;
      finished.push_back(id);
    } else if (entered.insert(id).second) {
      stack.emplace_back(id, true);
      for (const NodeId needed : dependencies(id)) stack.emplace_back(needed, false);
    }
  }
  std::ranges::stable_sort(finished, {}, [&](NodeId id) { return placements_.at(id).phase; });
  for (int i = 0; i < std::ssize(finished); ++i) placements_.at(finished[i]).order = i;
}

bool Nest::strides_by(int scope, VarId variable) const {
  return std::ranges::any_of(scopes_[scope].nodes, [&](NodeId id) {
    return program_[id].op == Op::Load && jumps_with(program_, program_[id].operands, variable);
  });
}

bool Nest::reductions_stride_by(int scope, VarId variable) const {
  return std::ranges::any_of(scopes_[scope].reductions, [&](int inner) {
    return strides_by(inner, variable) || reductions_stride_by(inner, variable);
  });
}

double Nest::work(int scope, const std::function<double(NodeId)>& count) const {
  auto total = static_cast<double>(scopes_[scope].nodes.size());
  for (const int inner : scopes_[scope].reductions) {
    total += count(extent(inner)) * (1 + work(inner, count));
  }
  return total;
}

}  // namespace isobit::codegen::map
