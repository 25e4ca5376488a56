#include "codegen/map/blocks.h"

#include <algorithm>
#include <utility>

#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;
using language::Program;
using language::Store;
using language::VarId;

std::vector<NodeId> reductions_of(const Program& program, const Store& store) {
  std::vector<NodeId> nodes = plan::nodes_of(program, store);
  std::erase_if(nodes, [&](NodeId id) { return !is_reduction(program[id].op); });
  return nodes;
}

// `quotient` is the column divided by the length of a block.
Store split_column(Program& program, const Store& store, NodeId quotient) {
  const NodeId column = store.indices.back();
  const NodeId length = program.integer(plan::as_quotient(program, quotient)->divisor);
  const NodeId columns = *program.variables[store.variables.back()].extent;
  const NodeId spare = program.apply(Op::Sub, {length, program.integer(1)});
  const NodeId blocks = program.apply(Op::Div, {program.apply(Op::Add, {columns, spare}), length});
  const VarId block = program.add_variable({"block", blocks});
  const VarId place = program.add_variable({"place", length});
  const NodeId start = program.apply(Op::Mul, {length, program.variable(block)});
  const NodeId index = program.apply(Op::Add, {start, program.variable(place)});

  Store split = plan::rewrite(program, store, [&](NodeId old, NodeId id) {
    return old == quotient ? program.variable(block) : old == column ? index : id;
  });
  split.variables.back() = block;
  split.variables.push_back(place);
  if (program.constant(program.apply(Op::Mod, {columns, length})) == 0) return split;
  // The store's own condition may read along the column, which is safe only inside the row.
  const NodeId inside = program.apply(Op::Less, {index, columns});
  split.condition =
      program.depends_on(store.condition, store.variables.back())
          ? program.apply(Op::Select, {inside, split.condition, program.boolean(false)})
          : program.apply(Op::And, {inside, split.condition});
  return split;
}

// Whether two reductions differ only in the variable that they bind.
bool are_alike(Program& program, NodeId first, NodeId second) {
  language::Node a = program[first];
  const language::Node b = program[second];
  if (a.op != b.op || program.variables[a.value].extent != program.variables[b.value].extent) {
    return false;
  }
  const NodeId renamed = program.variable(static_cast<VarId>(b.value));
  for (NodeId& operand : a.operands) {
    operand = substitute(program, operand, {{static_cast<VarId>(a.value), renamed}});
  }
  return a.operands == b.operands;
}

// The store in the variables of the carrier's row, if the two then share a reduction.
std::optional<Store> as_rider(Program& program, Store store, const Store& carrier) {
  if (store.variables.size() + 1 != carrier.variables.size() || is_scatter(program, store)) {
    return std::nullopt;
  }
  std::unordered_map<VarId, NodeId> renamed;
  for (size_t i = 0; i < store.variables.size(); ++i) {
    const VarId own = std::exchange(store.variables[i], carrier.variables[i]);
    if (program.variables[own].extent != program.variables[carrier.variables[i]].extent) {
      return std::nullopt;
    }
    store.indices[i] = renamed[own] = program.variable(carrier.variables[i]);
  }
  store.condition = substitute(program, store.condition, renamed);
  store.value = substitute(program, store.value, renamed);

  const std::vector<NodeId> offered = reductions_of(program, carrier);
  bool shares = false;
  store = plan::rewrite(program, store, [&](NodeId, NodeId id) {
    if (!is_reduction(program[id].op)) return id;
    const auto twin =
        std::ranges::find_if(offered, [&](NodeId other) { return are_alike(program, id, other); });
    shares |= twin != offered.end();
    return twin != offered.end() ? *twin : id;
  });
  return shares ? std::optional(store) : std::nullopt;
}

}  // namespace

Pass split_into_blocks(Program& program, Pass pass) {
  std::vector<Store> carriers;
  for (Store& store : pass.stores) {
    for (const NodeId reduction : reductions_of(program, store)) {
      const std::optional<NodeId> quotient = plan::column_block(program, store, reduction);
      if (!quotient) continue;
      store = carriers.emplace_back(split_column(program, store, *quotient));
      break;
    }
  }
  for (const Store& carrier : carriers) {
    for (auto store = pass.stores.begin(); store != pass.stores.end(); ++store) {
      std::optional<Store> rider = as_rider(program, *store, carrier);
      if (!rider) continue;
      pass.riders.emplace(carrier.tensor, std::move(*rider));
      pass.stores.erase(store);
      break;
    }
  }
  return pass;
}

}  // namespace isobit::codegen::map
