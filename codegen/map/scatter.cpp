#include "codegen/map/scatter.h"

#include <algorithm>

#include "codegen/map/blocks.h"

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;
using language::Program;
using language::Store;
using language::VarId;

constexpr language::Type kInt{language::Type::Int};
constexpr language::Type kTicket{language::Type::Element, DType::I64};

// Drops each variable that only runs along an axis: the same writer wins all along it.
Store without_bystanders(const Program& program, Store store, std::vector<NodeId>& shape) {
  for (int axis = static_cast<int>(store.indices.size()) - 1; axis >= 0; --axis) {
    const language::Node& index = program[store.indices[axis]];
    if (index.op != Op::Var) continue;
    const auto variable = static_cast<VarId>(index.value);
    const auto uses = [&](NodeId id) { return program.depends_on(id, variable); };
    if (uses(store.condition) || std::ranges::count_if(store.indices, uses) > 1) continue;
    std::erase(store.variables, variable);
    store.indices.erase(store.indices.begin() + axis);
    shape.erase(shape.begin() + axis);
  }
  return store;
}

NodeId wins_by_scan(Program& program, const Store& store, VarId own) {
  const VarId rival = program.add_variable({"rival", program.variables[own].extent});
  const NodeId other = program.variable(rival);
  NodeId meets = language::substitute(program, store.condition, {{own, other}});
  for (const NodeId index : store.indices) {
    if (!program.depends_on(index, own)) continue;
    NodeId same = program.apply(Op::Equal, {index, substitute(program, index, {{own, other}})});
    // Under a Select, because an index may be in bounds only where the condition holds.
    meets = program.apply(Op::Select, {meets, same, program.boolean(false)});
  }
  const NodeId highest = program.add({Op::MaxOf, kInt, rival, {meets, other}});
  return program.apply(Op::Equal, {highest, program.variable(own)});
}

// Only the places that are written get cleared, so the time doesn't grow with the table.
NodeId wins_by_claim(Program& program, const Store& store, const std::vector<VarId>& rivals,
                     Pass& clear, Pass& enter) {
  std::vector<NodeId> shape = program.tensors[store.tensor].shape;
  Store entry = without_bystanders(program, store, shape);
  entry.tensor = static_cast<language::TensorId>(program.tensors.size());
  entry.checked = static_cast<uint8_t>((1U << shape.size()) - 1);
  program.tensors.push_back(
      {program.tensors[store.tensor].name + "_winners", DType::I64, shape, Role::Temporary});

  NodeId rank = program.integer(0);
  entry.value = program.add({Op::Narrow, kTicket, 0, {rank}});
  clear.stores.push_back(entry);
  for (const VarId variable : rivals) {
    const NodeId scaled = program.apply(Op::Mul, {rank, *program.variables[variable].extent});
    rank = program.apply(Op::Add, {scaled, program.variable(variable)});
  }
  entry.value = program.add({Op::Narrow, kTicket, 0, {rank}});
  enter.stores.push_back(entry);

  const NodeId winner =
      program.add({Op::Load, kTicket, entry.tensor, entry.indices, entry.checked});
  return program.apply(Op::Equal, {program.add({Op::Widen, kInt, 0, {winner}}), rank});
}

}  // namespace

std::vector<VarId> rival_variables(const Program& program, const Store& store) {
  std::vector<VarId> rivals = store.variables;
  std::erase_if(rivals, [&](VarId variable) {
    return std::ranges::any_of(store.indices,
                               [&](NodeId index) { return program.is_variable(index, variable); });
  });
  return rivals;
}

std::vector<Pass> settle_scatters(Program& program, std::span<const Store> stores, bool by_table) {
  std::vector<Pass> passes{{}, {.keeps_max = true}, {{stores.begin(), stores.end()}}};
  for (Store& store : passes[2].stores) {
    const std::vector<VarId> rivals = rival_variables(program, store);
    if (rivals.empty()) continue;
    const NodeId wins = by_table || rivals.size() > 1
                            ? wins_by_claim(program, store, rivals, passes[0], passes[1])
                            : wins_by_scan(program, store, rivals.front());
    store.condition = program.apply(Op::Select, {store.condition, wins, program.boolean(false)});
  }
  passes[2] = split_into_blocks(program, std::move(passes[2]));
  std::erase_if(passes, [](const Pass& pass) { return pass.stores.empty(); });
  return passes;
}

}  // namespace isobit::codegen::map
