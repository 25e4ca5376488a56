#include "reference/evaluator.h"

#include <algorithm>

#include "reference/memory.h"
#include "reference/operations.h"

namespace isobit::reference {

using language::Node;
using language::NodeId;
using language::Op;

int64_t Call::extent_of(language::VarId variable) const {
  return std::max<int64_t>(program.evaluate(*program.variables[variable].extent, dyn), 0);
}

void Evaluator::Scope::bind(language::VarId variable, Lanes lanes) {
  Versioned binding{std::move(lanes), ++evaluator_.clock_};
  shadowed_.emplace_back(variable, std::exchange(evaluator_.variables_[variable], binding));
}

Evaluator::Scope::~Scope() {
  for (auto& [variable, binding] : shadowed_) evaluator_.variables_[variable] = std::move(binding);
}

Evaluator::Evaluator(const Call& call)
    : call_(call),
      program_(call.program),
      variables_(program_.variables.size()),
      values_(program_.node_count()) {
  for (const language::Let& let : program_.lets) let_reduces_.push_back(reduces(let.body));
  for (const language::Selection& each : program_.selections) selections_[each.node] = &each;
}

bool Evaluator::reduces(NodeId id) const {
  return std::ranges::any_of(reachable(program_, {&id, 1}), [&](NodeId each) {
    const Node& node = program_[each];
    return is_reduction(node.op) || (node.op == Op::Let && let_reduces_[node.value]);
  });
}

const language::Selection* Evaluator::selection_at(NodeId id) const {
  const auto found = selections_.find(id);
  return found == selections_.end() ? nullptr : found->second;
}

// Scopes nest, so the newest of some bindings tells what the others are.
int64_t Evaluator::version_of(NodeId id) const {
  int64_t version = 0;
  for (const language::VarId variable : program_.free_variables(id)) {
    version = std::max(version, variables_[variable].version);
  }
  return version;
}

Lanes Evaluator::evaluate(NodeId id) {
  const int64_t version = version_of(id);
  if (values_[id].version != version) values_[id] = {compute(id), version};
  return values_[id].lanes;
}

std::vector<Lanes> Evaluator::evaluate(std::span<const NodeId> ids) {
  std::vector<Lanes> values;
  values.reserve(ids.size());
  for (const NodeId id : ids) values.push_back(evaluate(id));
  return values;
}

Lanes Evaluator::compute(NodeId id) {
  if (const language::Selection* selection = selection_at(id)) return find_top(*selection);
  const Node& node = program_[id];
  switch (node.op) {
    case Op::Const:
      return Lanes(node.value);
    case Op::Size:
      return Lanes(call_.dyn[node.value]);
    case Op::Var:
    case Op::Carried:
      return variables_[node.value].lanes;
    case Op::Load: {
      const TensorView& tensor = call_.tensors[node.value];
      return load(tensor, locate(tensor, evaluate(node.operands)));
    }
    case Op::Let:
      return call_let(node);
    case Op::Decoded:
      return evaluate(node.operands[0]);
    case Op::Select:
      return select(node);
    case Op::Fold:
    case Op::Sum:
    case Op::MaxOf:
      return recall_reduction(id);
    case Op::Dot:
      return dot(node);
    case Op::Loop: {
      std::vector<Lanes> results = run_loop(id);
      results_[id] = std::move(results);
      return Lanes();
    }
    case Op::Result:
      evaluate(node.operands[0]);
      return results_.at(node.operands[0])[node.value];
    default:
      return apply(program_, node, evaluate(node.operands));
  }
}

Lanes Evaluator::select(const Node& node) {
  const Lanes condition = evaluate(node.operands[0]);
  if (condition.all()) return evaluate(node.operands[1]);
  if (condition.none()) return evaluate(node.operands[2]);
  return apply(program_, node, evaluate(node.operands));
}

Lanes Evaluator::run_let(const language::Let& let, std::span<const Lanes> arguments) {
  Scope scope(*this);
  for (size_t i = 0; i < arguments.size(); ++i) scope.bind(let.parameters[i], arguments[i]);
  return evaluate(let.body);
}

}  // namespace isobit::reference
