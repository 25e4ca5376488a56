#include "codegen/overlap.h"

#include <algorithm>
#include <set>

#include "codegen/contraction.h"

namespace isobit::codegen {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::Program;
using language::Store;
using language::VarId;

// Whether an extent is above zero whenever the product has a row, and so is launched.
bool is_never_empty(const Program& program, const Contraction& product, NodeId extent) {
  return program.constant(extent).value_or(0) > 0 ||
         std::ranges::any_of(product.row_variables,
                             [&](VarId row) { return program.variables[row].extent == extent; });
}

// It doesn't look inside reductions, whose operands and scales are read after the wait.
bool reads_any(const Program& program, std::vector<NodeId> pending,
               const std::set<int64_t>& tensors) {
  for (std::set<NodeId> seen; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    const Node& node = program[id];
    if (is_reduction(node.op) || !seen.insert(id).second) continue;
    if (node.op == Op::Load && tensors.contains(node.value)) return true;
    pending.insert(pending.end(), node.operands.begin(), node.operands.end());
  }
  return false;
}

}  // namespace

bool may_start_early(const Problem& problem, int stage) {
  if (stage == 0) return false;
  const Program& program = problem.plan.program;
  const std::vector<Stage>& stages = problem.plan.stages;
  const Contraction& product = *stages[stage].contraction;
  // A step with no blocks isn't launched, and some earlier one would be running in its place.
  const auto is_launched = [&](const Store& store) {
    return std::ranges::all_of(store.variables, [&](VarId variable) {
      return is_never_empty(program, product, *program.variables[variable].extent);
    });
  };
  const std::vector<Store>& previous = stages[stage - 1].stores;
  const auto maker = std::ranges::find(previous, product.input.tensor, &Store::tensor);
  if (maker == previous.end() || !is_launched(*maker)) return false;

  // That step may do any of the stages back to the last product, or release this one while that
  // product runs.
  std::set<int64_t> written;
  for (int before = stage - 1; before >= 0; --before) {
    for (const Store& other : stages[before].stores) written.insert(other.tensor);
    if (stages[before].kind != Stage::Dot) continue;
    if (!is_launched(stages[before].stores.front())) return false;
    break;
  }
  const Store& store = stages[stage].stores.front();
  std::vector<NodeId> early = program[product.input.load].operands;
  early.insert(early.end(), {store.value, store.condition, product.weights.front().value(),
                             product.weights.back().value()});
  return !reads_any(program, std::move(early), written);
}

// Behind its own sort, a product has no tiles to start on.
bool starts_early(const Problem& problem, int stage, std::span<const Step> before) {
  return problem.target.overlaps_launches() && may_start_early(problem, stage) &&
         before.back().stage != stage;
}

// Otherwise no weights would be read from the first product's last tiles until the second had
// found its own.
bool releases_first(const Problem& problem, int last_stage, std::span<const Step> before) {
  const std::vector<Stage>& stages = problem.plan.stages;
  return problem.target.overlaps_launches() && !before.empty() &&
         stages[before.back().stage].kind == Stage::Dot && last_stage + 1 < std::ssize(stages) &&
         stages[last_stage + 1].kind == Stage::Dot;
}

void hoist_sort(const Problem& problem, int stage, int count, std::vector<Step>& steps) {
  if (!may_start_early(problem, stage)) return;
  // A step that releases first would let the product overlap the sort too.
  const auto sort = steps.end() - count;
  if (sort[-1].releases_first || problem.plan.stages[sort[-1].stage].kind != Stage::Map) return;
  std::rotate(sort - 1, sort, steps.end());
}

}  // namespace isobit::codegen
