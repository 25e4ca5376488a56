#include "language/bounds.h"

#include <map>
#include <set>

#include "language/let_extents.h"
#include "language/limits.h"
#include "language/prover.h"
#include "support/error.h"

namespace isobit::language {
namespace {

NodeId copy_extent(const Program& from, NodeId extent, Program& to) {
  Node node = from[extent];
  for (NodeId& operand : node.operands) operand = copy_extent(from, operand, to);
  return to.add(std::move(node));
}

// Works on a copy of the program, since proofs and inlined lets leave many nodes behind.
class BoundsChecker {
 public:
  BoundsChecker(Program program, const Signature& signature)
      : program_(std::move(program)), signature_(signature) {
    for (const Requirement& requirement : program_.requirements) {
      required_ = with(required_, requirement.condition);
    }
  }

  void check(const Store& store) {
    store_ = &store;
    visited_.clear();
    NodeId facts = required_;
    // A store over an empty range evaluates nothing, so x[0] is safe beside x[t].
    for (const VarId variable : store.variables) {
      const NodeId extent = *program_.variables[variable].extent;
      facts = with(facts, program_.apply(Op::Less, {program_.integer(0), extent}));
    }
    visit(store.condition, facts);
    facts = with(facts, store.condition);
    for (const NodeId index : store.indices) visit(index, facts);
    prove_indices(store.tensor, store.indices, store.checked, facts, store.span);
    visit(store.value, facts);
  }

  void give_extents(Program& original) {
    for (const auto& [parameter, uses] : uses_) {
      if (const auto extent = common_extent(program_, traits_, prover_, uses)) {
        original.variables[parameter].extent = copy_extent(program_, *extent, original);
      }
    }
  }

 private:
  NodeId with(NodeId facts, NodeId condition) {
    const bool tells = traits_[condition].guards || program_.constant(condition);
    return tells ? program_.apply(Op::And, {facts, condition}) : facts;
  }

  void spend(size_t operations, Span span) {
    operations_ += operations;
    if (operations_ > kMaxOperations)
      refuse_past_limit(program_, span, kMaxOperations, "operations");
  }

  void visit(NodeId id, NodeId facts) {
    if (!traits_[id].data || !visited_.emplace(id, facts).second) return;
    spend(1, store_->span);
    const Node node = program_[id];
    if (is_conditional(node.op)) {
      const NodeId test = node.operands[0];
      visit(test, facts);
      visit(node.operands[1], with(facts, test));
      if (node.operands.size() == 2) return;
      const NodeId holds = node.op == Op::Select ? program_.apply(Op::Not, {test}) : test;
      return visit(node.operands[2], with(facts, holds));
    }
    for (const NodeId operand : node.operands) visit(operand, facts);
    if (node.op == Op::Load) check_load(node, facts);
    if (node.op == Op::Let) visit(enter_let(id, facts), facts);
  }

  // Notes the use, and returns the let's body at its indices.
  NodeId enter_let(NodeId id, NodeId facts) {
    const Node use = program_[id];
    const Let& let = program_.lets[use.value];
    std::unordered_map<VarId, NodeId> arguments;
    for (size_t i = 0; i < use.operands.size(); ++i) {
      uses_[let.parameters[i]].push_back({use.operands[i], facts});
      arguments[let.parameters[i]] = use.operands[i];
    }
    const auto [entry, fresh] = bodies_.try_emplace(id);
    if (fresh) {
      spend(reachable(program_, {&let.body, 1}).size(), use.span);
      entry->second = substitute(program_, let.body, arguments);
    }
    return entry->second;
  }

  void check_load(const Node& load, NodeId facts) {
    const auto tensor = static_cast<TensorId>(load.value);
    if (program_.tensors[tensor].role == Role::InOut) check_in_place(load);
    prove_indices(tensor, load.operands, load.checked, facts, load.span);
  }

  // Threads write in no set order, so each may read only the element that it alone writes.
  void check_in_place(const Node& load) {
    const std::string& name = program_.tensors[load.value].name;
    const bool scatters = is_scatter(program_, *store_);
    const char* fault = load.value != store_->tensor       ? "by the store to another tensor"
                        : scatters                         ? "by a scatter into it"
                        : load.operands != store_->indices ? "away from the element being written"
                                                           : nullptr;
    if (fault == nullptr) return;
    fail_at(*program_.source, load.span, fmt::format("the inout `{}` is read {}", name, fault),
            "that would race with its store: make it an input, and write a separate output");
  }

  void prove_indices(TensorId tensor, const std::vector<NodeId>& indices, unsigned checked,
                     NodeId facts, Span span) {
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      const NodeId index = indices[axis];
      const NodeId extent = program_.tensors[tensor].shape[axis];
      const Node& node = program_[index];
      const bool plain = node.op == Op::Var && program_.variables[node.value].extent == extent;
      if (plain || (checked >> axis & 1) != 0) continue;
      if (!prover_.implies(facts, program_.apply(Op::LessEqual, {program_.integer(0), index}))) {
        refuse_index(tensor, axis, "may be negative", span);
      }
      if (!prover_.implies(facts, program_.apply(Op::Less, {index, extent}))) {
        refuse_index(tensor, axis, "may reach its size, " + axis_text(tensor, axis), span);
      }
    }
  }

  // "T", "2*D = 8192"
  std::string axis_text(TensorId tensor, size_t axis) const {
    const std::string& text = signature_.parameters[tensor].axes[axis];
    const auto size = program_.constant(program_.tensors[tensor].shape[axis]);
    return size && std::to_string(*size) != text ? fmt::format("{} = {}", text, *size) : text;
  }

  [[noreturn]] void refuse_index(TensorId tensor, size_t axis, std::string_view fault, Span span) {
    if (prover_.exhausted()) {
      fail_at(*program_.source, span, "the kernel's indices take too long to prove in range",
              "simplify them, or split it into several kernels");
    }
    fail_at(
        *program_.source, span,
        fmt::format("the index on axis {} of `{}` {}", axis, program_.tensors[tensor].name, fault),
        "guard it with `if` or `where`, or relate the sizes with `requires`");
  }

  Program program_;
  const Signature& signature_;
  TraitTable traits_{program_};
  Prover prover_{program_, traits_};
  NodeId required_ = program_.boolean(true);
  const Store* store_ = nullptr;
  std::set<std::pair<NodeId, NodeId>> visited_;  // Each node with its facts, in this store.
  std::unordered_map<NodeId, NodeId> bodies_;    // By Let node.
  std::map<VarId, std::vector<IndexUse>> uses_;  // By let parameter.
  size_t operations_ = 0;
};

}  // namespace

void prove_bounds(Program& program, const Signature& signature) {
  BoundsChecker checker(program, signature);
  for (const Store& store : program.stores) checker.check(store);
  checker.give_extents(program);
}

}  // namespace isobit::language
