// Walks a program one point at a time, under its conditions, to find a loaded index out of range.
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "language/loops.h"
#include "reference/evaluator.h"
#include "reference/reference.h"
#include "support/error.h"
#include "support/thread_pool.h"

namespace isobit::reference {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::Program;
using language::VarId;

// The variables that decide whether an index under a node is out of range. The others need only
// one value each. Nullopt if no index there is checked.
using Deciders = std::optional<std::set<VarId>>;

template <typename Variables>
void include(Deciders& deciders, const Variables& variables) {
  if (!deciders) deciders.emplace();
  deciders->insert(variables.begin(), variables.end());
}

class IndexChecker {
 public:
  explicit IndexChecker(const Call& call)
      : call_(call), program_(call.program), evaluator_(call), visited_(program_.node_count(), -1) {
    for (NodeId id = 0; id < program_.node_count(); ++id) {
      deciders_.push_back(find_deciders(program_[id]));
    }
  }

  void check(const language::Store& store) {
    Deciders deciders = of_access(store.indices, store.checked);
    if (deciders_[store.value]) include(deciders, *deciders_[store.value]);
    if (!deciders && !deciders_[store.condition]) return;
    include(deciders, program_.free_variables(store.condition));
    for_each_point(store.variables, *deciders, [&] {
      evaluator_.forget_if_full();
      visit(store.condition);
      if (value_of(store.condition) == 0) return;
      visit_access(store.tensor, store.indices, store.checked);
      visit(store.value);
    });
  }

 private:
  Deciders of_access(std::span<const NodeId> operands, int checked) const {
    Deciders deciders;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (deciders_[operands[i]]) include(deciders, *deciders_[operands[i]]);
      if (i < kMaxRank && (checked >> i & 1) != 0) {
        include(deciders, program_.free_variables(operands[i]));
      }
    }
    return deciders;
  }

  // A reduction's own variable stays among its deciders, where it does no harm.
  Deciders find_deciders(const Node& node) const {
    Deciders deciders = of_access(node.operands, node.checked);
    if (guards_a_check(node)) include(deciders, program_.free_variables(node.operands[0]));
    if (node.op == Op::Loop && deciders) include_turns(*deciders, node);
    // The planner leaves the calls of lets that it has removed behind, unused.
    if (node.op != Op::Let || node.value >= std::ssize(program_.lets)) return deciders;
    const language::Let& let = program_.lets[node.value];
    ISOBIT_ASSERT(let.body < std::ssize(deciders_));
    if (!deciders_[let.body]) return deciders;
    include(deciders, std::set<VarId>());
    for (size_t i = 0; i < let.parameters.size(); ++i) {
      if (deciders_[let.body]->contains(let.parameters[i])) {
        include(deciders, program_.free_variables(node.operands[i]));
      }
    }
    return deciders;
  }

  // What decides a loop's turns, and those of its carries that decide an index.
  void include_turns(std::set<VarId>& deciders, const Node& loop) const {
    const auto add = [&](NodeId id) {
      deciders.insert(program_.free_variables(id).begin(), program_.free_variables(id).end());
    };
    add(loop.operands[0]);
    add(loop.operands[1]);
    for (size_t known = 0; std::exchange(known, deciders.size()) != deciders.size();) {
      for (const language::Carry& carry : carries_of(program_, loop)) {
        if (!deciders.contains(carry.variable)) continue;
        add(carry.start);
        add(carry.next);
      }
    }
  }

  void visit_loop(const Node& loop, const std::set<VarId>& deciders) {
    const std::vector<language::Carry> carries = carries_of(program_, loop);
    visit(loop.operands[0]);
    visit(loop.operands[1]);
    for (const language::Carry& carry : carries) visit(carry.start);
    evaluator_.run_turns(
        loop, [&](VarId variable) { return deciders.contains(variable); },
        [&] {
          for (const language::Carry& carry : carries) visit(carry.next);
        });
  }

  bool guards_a_check(const Node& node) const {
    return is_conditional(node.op) && of_access(std::span(node.operands).subspan(1), 0).has_value();
  }

  Word value_of(NodeId id) { return evaluator_.evaluate(id)[0]; }

  void for_each_point(std::span<const VarId> variables, const std::set<VarId>& deciders,
                      FunctionRef<void()> body) {
    if (variables.empty()) return body();
    int64_t extent = call_.extent_of(variables[0]);
    if (!deciders.contains(variables[0])) extent = std::min<int64_t>(extent, 1);
    for (int64_t position = 0; position < extent; ++position) {
      Evaluator::Scope scope(evaluator_);
      scope.bind(variables[0], Lanes(position));
      for_each_point(variables.subspan(1), deciders, body);
    }
  }

  void visit(NodeId id) {
    if (!deciders_[id]) return;
    const int64_t version = evaluator_.version_of(id);
    if (std::exchange(visited_[id], version) == version) return;
    if (const auto* selection = evaluator_.selection_at(id)) return visit_top(*selection);
    const Node& node = program_[id];
    const auto variable = static_cast<VarId>(node.value);
    if (node.op == Op::Loop) {
      visit_loop(node, *deciders_[id]);
    } else if (is_reduction(node.op)) {
      for_each_point({&variable, 1}, *deciders_[id], [&] { visit_operands(node); });
    } else if (node.op == Op::Load) {
      visit_access(static_cast<language::TensorId>(node.value), node.operands, node.checked);
    } else {
      visit_operands(node);
    }
    if (node.op == Op::Let && deciders_[program_.lets[node.value].body]) {
      Evaluator::Scope scope(evaluator_);
      const NodeId body = enter_let(scope, node);
      if (is_new_point(node)) visit(body);
    }
  }

  // Where the calls of lets multiply, most are at indices that have been checked.
  bool is_new_point(const Node& call) {
    const language::Let& let = program_.lets[call.value];
    if (!let.multiplies) return true;
    std::vector<Word> point{call.value};
    for (const VarId parameter : let.parameters) {
      if (deciders_[let.body]->contains(parameter)) point.push_back(evaluator_.value_of(parameter));
    }
    return entered_.insert(std::move(point)).second;
  }

  void visit_top(const language::Selection& selection) {
    const language::Contest& contest = selection.contest;
    visit(selection.place);
    for_each_point({&contest.candidate, 1}, {contest.candidate}, [&] {
      visit(contest.condition);
      if (value_of(contest.condition) != 0) visit(contest.score);
    });
  }

  void visit_operands(const Node& node) {
    if (!guards_a_check(node)) {
      for (const NodeId operand : node.operands) visit(operand);
      return;
    }
    visit(node.operands[0]);
    const bool holds = value_of(node.operands[0]) != 0;
    if (node.op == Op::Select) return visit(node.operands[holds ? 1 : 2]);
    if (!holds) return;
    for (const NodeId term : std::span(node.operands).subspan(1)) visit(term);
  }

  // Returns the let's body.
  NodeId enter_let(Evaluator::Scope& scope, const Node& call) {
    const language::Let& let = program_.lets[call.value];
    const std::vector<Lanes> arguments = evaluator_.evaluate(call.operands);
    for (size_t i = 0; i < arguments.size(); ++i) scope.bind(let.parameters[i], arguments[i]);
    return let.body;
  }

  void visit_access(language::TensorId tensor, std::span<const NodeId> indices, int checked) {
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      visit(indices[axis]);
      if ((checked >> axis & 1) == 0) continue;
      const Word index = value_of(indices[axis]);
      const int64_t size = call_.tensors[tensor].shape[axis];
      if (index >= 0 && index < size) continue;
      const std::string source = source_of(indices[axis]);
      fail(ErrorKind::Argument, "{}: index {}{} is out of range for axis {} of {}, of size {}",
           program_.name, index, source.empty() ? "" : ", from " + source + ",", axis,
           program_.tensors[tensor].name, size);
    }
  }

  // The element that an index was made from, as "row[3]". Empty if it comes out of a reduction.
  std::string source_of(NodeId id) {
    const Node& node = program_[id];
    if (is_reduction(node.op) || !searched_.insert(id).second) return "";
    if (node.op == Op::Load) {
      std::string position;
      for (const NodeId index : node.operands) {
        position += fmt::format("{}{}", position.empty() ? "" : ", ", value_of(index));
      }
      return fmt::format("{}[{}]", program_.tensors[node.value].name, position);
    }
    std::string source;
    if (node.op == Op::Let) {
      Evaluator::Scope scope(evaluator_);
      source = source_of(enter_let(scope, node));
    }
    for (const NodeId operand : node.operands) {
      if (source.empty()) source = source_of(operand);
    }
    return source;
  }

  const Call& call_;
  const Program& program_;
  Evaluator evaluator_;
  std::vector<Deciders> deciders_;
  std::vector<int64_t> visited_;  // The version at which each node was last checked.
  std::set<NodeId> searched_;
  std::set<std::vector<Word>> entered_;  // A let, and the indices that matter to it.
};

}  // namespace

void check_indices(const Program& program, std::span<const TensorView> tensors,
                   std::span<const int64_t> dyn, MatrixUnit unit) {
  const Call call{program, tensors, dyn, unit};
  // Inside the loop, float conditions see IEEE arithmetic.
  parallel_for(1, [&](int64_t) {
    IndexChecker checker(call);
    for (const language::Store& store : program.stores) checker.check(store);
  });
}

}  // namespace isobit::reference
