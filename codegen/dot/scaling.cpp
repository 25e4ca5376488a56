#include "codegen/dot/scaling.h"

#include <algorithm>
#include <map>
#include <set>

#include "codegen/dot/printer.h"
#include "codegen/plan/index_form.h"

namespace isobit::codegen::dot {
namespace {

using language::Node;
using language::Op;
using language::Program;

struct Uses {
  bool sum = false;
  bool row = false;  // Otherwise than through the group.
  bool column = false;
  bool memory = false;
};

// The operands of a Load that the row's group stands for. Rows whose group is out of range share
// one, so the Load must be out of range for all of them too. If it may not be, there are none.
std::set<NodeId> group_operands(const Gemm& gemm, const Program& program, const Node& load) {
  const Operand& weights = gemm.weights[0];
  std::set<NodeId> found;
  for (const int axis : gemm.grouping.axes) {
    const NodeId index = program[weights.load].operands[axis];
    const auto place = std::ranges::find(load.operands, index);
    if (place == load.operands.end() ||
        program.tensors[load.value].shape[place - load.operands.begin()] !=
            program.tensors[weights.tensor].shape[axis]) {
      return {};
    }
    found.insert(index);
  }
  return found;
}

std::map<NodeId, Uses> find_uses(const Gemm& gemm, const Program& program,
                                 std::span<const NodeId> roots) {
  std::map<NodeId, Uses> all;
  for (const NodeId id : language::reachable(program, roots)) {
    const Node& node = program[id];
    Uses uses{.sum = node.op == Op::Dot,
              .row = node.op == Op::Var && std::ranges::count(gemm.row_variables, node.value) > 0,
              .column = program.depends_on(id, gemm.column),
              .memory = node.op == Op::Load};
    const auto of_group = uses.memory ? group_operands(gemm, program, node) : std::set<NodeId>{};
    for (const NodeId operand : node.operands) {
      if (of_group.contains(operand)) continue;
      uses.sum |= all[operand].sum;
      uses.row |= all[operand].row;
      uses.memory |= all[operand].memory;
    }
    all[id] = uses;
  }
  return all;
}

// How many aligned neighbouring columns have one quotient, if `node` divides a progression of them.
std::optional<int> run_of_quotient(const Program& program, NodeId id, VarId column) {
  const auto quotient = plan::as_quotient(program, id);
  if (!quotient) return std::nullopt;
  const auto line = plan::as_progression(program, quotient->dividend, column);
  const int64_t divisor = quotient->divisor;
  if (!line || line->start < 0 || line->step < 1 || line->step > divisor || divisor > INT32_MAX) {
    return std::nullopt;
  }
  int run = kBlockUnit;
  const auto stays = [&](int64_t span) {
    return divisor % span == 0 && line->start % span < line->step;
  };
  while (run > 1 && !stays(run * line->step)) run /= 2;
  return run;
}

int shared_columns(const Program& program, std::span<const NodeId> values, VarId column) {
  std::map<NodeId, int> runs;
  for (const NodeId id : language::reachable(program, values)) {
    const Node& node = program[id];
    int run = node.op == Op::Var && node.value == column ? 1 : kBlockUnit;
    for (const NodeId operand : node.operands) run = std::min(run, runs[operand]);
    runs[id] = run_of_quotient(program, id, column).value_or(run);
  }
  int least = kBlockUnit;
  for (const NodeId value : values) least = std::min(least, runs[value]);
  return least;
}

Scaling::Term read_term(Program& program, NodeId fold, VarId block) {
  const Node node = program[fold];
  const auto own = static_cast<VarId>(node.value);
  // A substitution gives a Dot a new variable, so factors that share one are renamed together.
  NodeId whole = node.operands[1];
  const bool is_fused = node.operands.size() == 3;
  if (is_fused) whole = program.apply(Op::Fma, {whole, node.operands[2], whole});
  if (own != block) whole = language::substitute(program, whole, {{own, program.variable(block)}});

  Scaling::Term term{.factors = {whole}};
  if (is_fused) term.factors = {program[whole].operands[0], program[whole].operands[1]};
  for (const NodeId id : language::reachable(program, term.factors)) {
    if (program[id].op == Op::Dot) term.dot = id;
  }
  return term;
}

}  // namespace

Scaling::Scaling(const Gemm& gemm) : program(gemm.program) {
  if (!gemm.folds()) return;
  block = *gemm.input.block;
  std::vector<NodeId> pending;
  for (const NodeId fold : gemm.products) {
    const Term& term = terms.emplace_back(read_term(program, fold, block));
    pending.insert(pending.begin(), term.factors.begin(), term.factors.end());
  }

  const std::map<NodeId, Uses> all = find_uses(gemm, program, pending);
  for (std::set<NodeId> seen; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    const Node& node = program[id];
    if (node.op == Op::Dot || !seen.insert(id).second) continue;
    const Uses& uses = all.at(id);
    if (uses.sum || (uses.row && uses.column)) {
      pending.insert(pending.end(), node.operands.begin(), node.operands.end());
    } else if (uses.row) {
      row_values.push_back(id);
    } else if (uses.memory || !program.free_variables(id).empty()) {
      column_values.push_back(id);
    }
  }
  columns = shared_columns(program, column_values, gemm.column);
}

int Scaling::row_bytes() const { return struct_bytes(program, row_values); }
int Scaling::column_bytes() const { return struct_bytes(program, column_values); }

}  // namespace isobit::codegen::dot
