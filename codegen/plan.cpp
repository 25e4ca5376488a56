#include "codegen/plan.h"

#include <algorithm>

#include "codegen/attention/recogniser.h"
#include "codegen/plan/graph.h"
#include "codegen/plan/loops.h"
#include "codegen/plan/passes.h"
#include "codegen/plan/recogniser.h"
#include "codegen/plan/sinks.h"
#include "support/error.h"

namespace isobit::codegen {
namespace {

using language::NodeId;
using language::Op;
using language::Program;
using language::Store;
using language::Type;

NodeId sum_of_products(Program& program, NodeId dot) {
  language::Node node = program[dot];
  const std::vector<NodeId> written = node.operands;
  node.operands.resize(2);
  for (NodeId& factor : node.operands) {
    factor = program.add(
        {.op = Op::Widen, .type = {Type::Float}, .operands = {factor}, .span = node.span});
  }
  node.op = Op::Sum;
  node.operands = {program.boolean(true), program.apply(Op::Mul, node.operands)};
  const NodeId sum = program.add(std::move(node));
  return written.size() > 2 ? program.apply(Op::Add, {sum, written[2]}) : sum;
}

enum class Dots { Chained, All };

void lower_portable_dots(Program& program, MatrixUnit unit, Dots which) {
  for (Store& store : program.stores) {
    store = plan::rewrite(program, store, [&](NodeId, NodeId id) {
      if (program[id].op != Op::Dot) return id;
      if (which == Dots::Chained && !plan::is_chained_dot(program, id)) return id;
      return plan::is_portable(program, id, unit) ? sum_of_products(program, id) : id;
    });
  }
}

// Only a main loop has a use for these marks.
void drop_decoding_marks(Program& program) {
  for (Store& store : program.stores) {
    if (plan::has_dot(program, store)) continue;
    store = plan::rewrite(program, store, [&](NodeId, NodeId id) {
      return program[id].op == Op::Decoded ? program[id].operands[0] : id;
    });
  }
}

// Whether it reads no temporary that a waiting store has yet to write, and writes no inout whose
// old values one has yet to read.
bool is_ready(const Program& program, const Store& store, const std::vector<Store>& waiting) {
  const auto needs_old_values = [&](const Store& other) {
    return other.tensor != store.tensor && !loads_of(program, other, store.tensor).empty();
  };
  const bool updates = program.tensors[store.tensor].role == Role::InOut;
  if (updates && std::ranges::any_of(waiting, needs_old_values)) return false;
  return std::ranges::none_of(plan::nodes_of(program, store), [&](NodeId id) {
    return plan::loads_temporary(program, id) &&
           std::ranges::count(waiting, program[id].value, &Store::tensor) > 0;
  });
}

// A Dot goes first, so that as many Map stores as can be are ready together.
Stage next_stage(const Program& program, const std::vector<Store>& waiting) {
  Stage maps;
  for (const Store& store : waiting) {
    if (!is_ready(program, store, waiting)) continue;
    if (plan::has_chained_dot(program, store)) return {Stage::Loop, {store}};
    if (plan::has_dot(program, store)) return {Stage::Dot, {store}};
    maps.stores.push_back(store);
  }
  ISOBIT_ASSERT(!maps.stores.empty());
  return maps;
}

std::vector<Stage> form_stages(const Program& program) {
  std::vector<Stage> stages;
  std::vector<Store> waiting = program.stores;
  while (!waiting.empty()) {
    for (const Store& store : stages.emplace_back(next_stage(program, waiting)).stores) {
      std::erase_if(waiting, [&](const Store& other) { return other.tensor == store.tensor; });
    }
  }
  return stages;
}

std::vector<Store> in_order(const std::vector<Stage>& stages) {
  std::vector<Store> stores;
  for (const Stage& stage : stages) {
    stores.insert(stores.end(), stage.stores.begin(), stage.stores.end());
  }
  return stores;
}

void add_contraction(Plan& plan, int index) {
  Stage& stage = plan.stages[index];
  const Store& store = stage.stores.front();
  auto found = plan::recognise(plan.program, store, plan::products_of(plan.program, store));
  if (const auto* obstacle = std::get_if<plan::Obstacle>(&found)) {
    ISOBIT_ASSERT(obstacle->kind == plan::Obstacle::NoMatrix);
    stage.refusal = {plan.program[obstacle->node].span, obstacle->cause, obstacle->remedy};
    return;
  }
  auto& contraction = std::get<Contraction>(found);
  contraction.sinks = plan::find_sinks(plan, index, contraction);
  stage.contraction = std::make_shared<const Contraction>(std::move(contraction));
}

}  // namespace

Plan make_plan(Program program, MatrixUnit unit) {
  Notes notes;
  plan::hold_tournaments(program, notes);
  plan::spell_indices_alike(program);
  // The cuts are those of a matrix unit on every target: what suits one suits a Sum too.
  plan::resolve_lets(program, notes);
  // Inlining has put indices inside one another.
  plan::spell_indices_alike(program);
  lower_portable_dots(program, unit, Dots::Chained);
  plan::unmask_block_dots(program);
  plan::note_unfused_folds(program, notes);
  plan::split_stores(program, unit, notes);
  plan::stage_updates(program);
  program.stores = in_order(form_stages(program));
  plan::restrict_temporaries(program);
  lower_portable_dots(program, unit, Dots::All);
  drop_decoding_marks(program);
  plan::spell_out_exp2(program);
  plan::check_moved_loads(program);
  std::vector<Stage> stages = form_stages(program);
  program.stores = in_order(stages);
  Plan plan{std::move(program), std::move(stages), std::move(notes)};
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
    if (plan.stages[stage].kind == Stage::Dot) add_contraction(plan, stage);
    if (plan.stages[stage].kind == Stage::Loop) attention::recognise(plan, stage);
  }
  return plan;
}

}  // namespace isobit::codegen
