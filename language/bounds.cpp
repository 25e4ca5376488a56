#include "language/bounds.h"

#include <algorithm>
#include <map>
#include <set>

#include "language/let_extents.h"
#include "language/limits.h"
#include "language/prover.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// How the checker gets from a call of a let into its body.
enum class Calls {
  // Each under its own indices and conditions, which proves the most. It gives up with
  // TooManyCalls where they multiply from let to let, as they do in a butterfly.
  FollowWhileFew,
  // A let with several calls is checked once, over extents that hold them all.
  Merge,
  FollowAll,
};

struct TooManyCalls {};

// Of one let that calls others, from one loop.
constexpr int kFewCalls = 16;

NodeId copy_extent(const Program& from, NodeId extent, Program& to) {
  Node node = from[extent];
  for (NodeId& operand : node.operands) operand = copy_extent(from, operand, to);
  return to.add(std::move(node));
}

// Works on a copy of the program, since proofs and inlined lets leave many nodes behind.
class BoundsChecker {
 public:
  BoundsChecker(Program program, const Signature& signature, Calls calls)
      : program_(std::move(program)), signature_(signature), calls_(calls) {
    for (const Requirement& requirement : program_.requirements) {
      required_ = with(required_, requirement.condition);
    }
  }

  void check(const Store& store) {
    store_ = &store;
    visited_.clear();
    NodeId facts = within(store.variables);
    visit(store.condition, facts);
    facts = with(facts, store.condition);
    for (const NodeId index : store.indices) visit(index, facts);
    prove_indices(store.tensor, store.indices, store.checked, facts, store.span);
    visit(store.value, facts);
  }

  // Call it after all the stores.
  void give_extents(Program& original) {
    if (calls_ == Calls::Merge) check_waiting_calls();
    for (const auto& [parameter, uses] : uses_) {
      const auto extent = calls_ == Calls::Merge
                              ? program_.variables[parameter].extent
                              : common_extent(program_, traits_, prover_, uses, false);
      if (extent) original.variables[parameter].extent = copy_extent(program_, *extent, original);
    }
    for (size_t i = 0; i < original.lets.size(); ++i) {
      original.lets[i].multiplies = program_.lets[i].multiplies;
    }
  }

 private:
  struct Call {
    NodeId node = 0;
    NodeId facts = 0;
    const Store* store = nullptr;

    friend auto operator<=>(const Call&, const Call&) = default;
  };

  // A let calls only earlier ones, so by its turn all its calls are known.
  void check_waiting_calls() {
    while (!waiting_.empty()) {
      const auto last = waiting_.extract(std::prev(waiting_.end()));
      const std::set<Call>& calls = last.mapped();
      Let& let = program_.lets[last.key()];
      let.multiplies = find_extents(let) && calls.size() > 1;
      store_ = calls.begin()->store;
      if (let.multiplies && holds_over_extents(let)) continue;
      for (const Call& call : calls) {
        store_ = call.store;
        visited_.clear();
        visit(body_of(call.node), call.facts);
      }
    }
  }

  bool find_extents(const Let& let) {
    bool found_all = true;
    for (const VarId parameter : let.parameters) {
      const auto extent = common_extent(program_, traits_, prover_, uses_[parameter], true);
      program_.variables[parameter].extent = extent;
      found_all &= extent.has_value();
    }
    return found_all;
  }

  // If it doesn't, the body may still be safe under the conditions around each call.
  bool holds_over_extents(const Let& let) {
    const auto before = waiting_;
    visited_.clear();
    try {
      visit(let.body, within(let.parameters));
      return true;
    } catch (const Error&) {
      waiting_ = before;
      return false;
    }
  }

  // Over an empty range nothing is evaluated, so x[0] is safe beside x[t].
  NodeId within(const std::vector<VarId>& variables) {
    NodeId facts = required_;
    for (const VarId variable : variables) {
      const NodeId extent = *program_.variables[variable].extent;
      facts = with(facts, program_.apply(Op::Less, {program_.integer(0), extent}));
    }
    return facts;
  }

  NodeId with(NodeId facts, NodeId condition) {
    const bool tells = traits_[condition].guards || program_.constant(condition);
    return tells ? program_.apply(Op::And, {facts, condition}) : facts;
  }

  void spend(size_t operations, Span span) {
    operations_ += operations;
    if (operations_ <= kMaxOperations) return;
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
    if (node.op != Op::Let) return;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      uses_[program_.lets[node.value].parameters[i]].push_back({node.operands[i], facts});
    }
    if (calls_ != Calls::Merge) return visit(body_of(id), facts);
    waiting_[node.value].insert({id, facts, store_});
  }

  // The let's body at the call's indices.
  NodeId body_of(NodeId call) {
    if (const auto known = bodies_.find(call); known != bodies_.end()) return known->second;
    const Node use = program_[call];
    const Let& let = program_.lets[use.value];
    const std::vector<NodeId> nodes = reachable(program_, {&let.body, 1});
    spend(nodes.size(), use.span);
    const auto is_call = [&](NodeId id) { return program_[id].op == Op::Let; };
    if (calls_ == Calls::FollowWhileFew && std::ranges::count_if(nodes, is_call) > 1 &&
        ++call_counts_[{use.value, program_.free_variables(call)}] > kFewCalls) {
      throw TooManyCalls();
    }
    std::unordered_map<VarId, NodeId> arguments;
    for (size_t i = 0; i < use.operands.size(); ++i) arguments[let.parameters[i]] = use.operands[i];
    return bodies_[call] = substitute(program_, let.body, arguments);
  }

  void check_load(const Node& load, NodeId facts) {
    const auto tensor = static_cast<TensorId>(load.value);
    if (program_.tensors[tensor].role == Role::InOut) check_in_place(load);
    prove_indices(tensor, load.operands, load.checked, facts, load.span);
  }

  // Other updates keep their new values aside until the old ones have been read. A scatter's tensor
  // may be a whole cache, which is too large for that.
  void check_in_place(const Node& load) {
    const Store& writer = *std::ranges::find(program_.stores, load.value, &Store::tensor);
    if (!is_scatter(program_, writer)) return;
    fail_at(*program_.source, load.span,
            fmt::format("the inout `{}` is read, but it is written by a scatter",
                        program_.tensors[load.value].name),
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
  Calls calls_;
  TraitTable traits_{program_};
  Prover prover_{program_, traits_};
  NodeId required_ = program_.boolean(true);
  const Store* store_ = nullptr;
  std::set<std::pair<NodeId, NodeId>> visited_;  // Each node with its facts, in this store.
  std::unordered_map<NodeId, NodeId> bodies_;    // By Let node.
  std::map<VarId, std::vector<IndexUse>> uses_;  // By let parameter.
  std::map<std::pair<int64_t, std::vector<VarId>>, int> call_counts_;  // By let and loop.
  std::map<int64_t, std::set<Call>> waiting_;                          // By let.
  size_t operations_ = 0;
};

void run_checker(Program& program, const Signature& signature, Calls calls) {
  BoundsChecker checker(program, signature, calls);
  for (const Store& store : program.stores) checker.check(store);
  checker.give_extents(program);
}

// Merging forgets what each call's conditions say, so its refusal is never the last word.
bool holds_with_calls_merged(Program& program, const Signature& signature) {
  try {
    run_checker(program, signature, Calls::Merge);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void prove_bounds(Program& program, const Signature& signature) {
  try {
    run_checker(program, signature, Calls::FollowWhileFew);
  } catch (const TooManyCalls&) {
    if (!holds_with_calls_merged(program, signature)) {
      run_checker(program, signature, Calls::FollowAll);
    }
  } catch (const Error&) {
    // The indices of a long chain, put inside one another, may be too much for the prover.
    if (program.lets.empty() || !holds_with_calls_merged(program, signature)) throw;
  }
}

}  // namespace isobit::language
