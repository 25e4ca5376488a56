#include <algorithm>
#include <set>
#include <unordered_map>

#include "codegen/plan/graph.h"
#include "codegen/plan/passes.h"

namespace isobit::codegen::plan {
namespace {

using language::Let;

// The heaviest thing that one evaluation of a let does.
enum class Work { Scalar, Reduction, Dot };

bool calls(const Program& program, NodeId id, int let) {
  return program[id].op == Op::Let && program[id].value == let;
}

// For each let, how many stores and other lets call it.
std::vector<int> count_callers(const Program& program) {
  std::vector<int> callers(program.lets.size());
  const auto count = [&](const std::vector<NodeId>& nodes) {
    std::set<int64_t> callees;
    for (const NodeId id : nodes) {
      if (program[id].op == Op::Let) callees.insert(program[id].value);
    }
    for (const int64_t callee : callees) ++callers[callee];
  };
  for (const Let& let : program.lets) count(nodes_of(program, let.body));
  for (const Store& store : program.stores) count(nodes_of(program, store));
  return callers;
}

// The work in a let's own body, and in the lets that exist only to feed it point by point: it is
// better to store `F(silu(gate[i]) * up[i])` than both `gate` and `up`.
Work work_of(const Program& program, const Let& let, std::span<const Work> earlier,
             std::span<const int> callers) {
  Work work = Work::Scalar;
  std::set<NodeId> outside_reductions{let.body};
  while (!outside_reductions.empty()) {
    const NodeId id = outside_reductions.extract(std::prev(outside_reductions.end())).value();
    const language::Node& node = program[id];
    if (is_reduction(node.op)) {
      work = std::max(work, node.op == Op::Dot ? Work::Dot : Work::Reduction);
      continue;
    }
    if (node.op == Op::Let && callers[node.value] == 1 &&
        program.free_variables(id).size() == let.parameters.size()) {
      work = std::max(work, earlier[node.value]);
    }
    outside_reductions.insert(node.operands.begin(), node.operands.end());
  }
  return work;
}

bool can_store(const Program& program, const Let& let) {
  return program[let.body].type.kind != language::Type::Bool &&
         std::ranges::all_of(let.parameters, [&](VarId parameter) {
           return program.variables[parameter].extent.has_value();
         });
}

// All the calls of one let, as they would run inline.
struct Demand {
  double total = 0;
  double in_one_store = 0;
  bool feeds_dot = false;
  bool outside_dot_stage = false;  // Some call is where a Dot can't be.
  bool is_folded = false;          // Some call varies with the index of a Fold.
};

bool varies_with_fold(const Program& program, const Sites& sites, NodeId call) {
  return std::ranges::any_of(sites, [&](const auto& entry) {
    const language::Node& node = program[entry.first];
    return node.op == Op::Fold && program.depends_on(call, static_cast<VarId>(node.value));
  });
}

Demand demand_for(const Program& program, int let) {
  Demand demand;
  for (const Store& store : program.stores) {
    double evaluations = 0;
    const Sites sites = find_sites(program, store);
    for (const auto& [id, site] : sites) {
      if (!calls(program, id, let)) continue;
      demand.is_folded |= varies_with_fold(program, sites, id);
      evaluations += site.evaluations;
      demand.feeds_dot |= site.is_dot_operand;
      demand.outside_dot_stage |= site.in_reduction || is_scatter(program, store) ||
                                  program.free_variables(id).size() < store.variables.size();
    }
    demand.total += evaluations;
    demand.in_one_store = std::max(demand.in_one_store, evaluations);
  }
  return demand;
}

bool should_store(const Program& program, int index, Work work) {
  const Let& let = program.lets[index];
  if (!can_store(program, let)) return false;
  const Demand demand = demand_for(program, index);
  const double size = volume(program, let.parameters);
  // Of a let that is used only in part, split_stores() stores just that part.
  if (demand.total < size) return false;
  const Op op = program[let.body].op;
  if (demand.feeds_dot && op != Op::Load && op != Op::Let) return true;
  if (work == Work::Dot) return demand.outside_dot_stage || demand.total > size;
  // Two stores may each compute it, for they can then share a launch. One thread takes all the
  // terms of a Fold, so they run in parallel only if they are stored.
  return work == Work::Reduction && (demand.in_one_store > size || demand.is_folded);
}

// `replacement` gets each distinct call once, so that the stores share its reductions.
void replace_calls(Program& program, int let, const std::function<NodeId(NodeId)>& replacement) {
  std::unordered_map<NodeId, NodeId> replaced;
  for (Store& store : program.stores) {
    store = rewrite(program, store, [&](NodeId, NodeId id) {
      if (!calls(program, id, let)) return id;
      if (!replaced.contains(id)) replaced[id] = replacement(id);
      return replaced[id];
    });
  }
}

void store_let(Program& program, int index) {
  const Let& let = program.lets[index];
  const TensorId tensor = add_temporary(program, let.name, let.parameters, let.body);
  replace_calls(program, index, [&](NodeId call) {
    return read_temporary(program, tensor, program[call].operands, call);
  });
}

void inline_let(Program& program, int index) {
  const Let& let = program.lets[index];
  replace_calls(program, index, [&](NodeId call) {
    std::unordered_map<VarId, NodeId> arguments;
    for (size_t i = 0; i < let.parameters.size(); ++i) {
      arguments[let.parameters[i]] = program[call].operands[i];
    }
    return substitute(program, let.body, arguments);
  });
}

}  // namespace

void resolve_lets(Program& program) {
  const std::vector<int> callers = count_callers(program);
  std::vector<Work> work;
  work.reserve(program.lets.size());
  for (const Let& let : program.lets) work.push_back(work_of(program, let, work, callers));
  // A let calls only earlier ones, so by its turn all of its calls are in the stores.
  for (int let = static_cast<int>(program.lets.size()) - 1; let >= 0; --let) {
    if (should_store(program, let, work[let])) {
      store_let(program, let);
    } else {
      inline_let(program, let);
    }
  }
  program.lets.clear();
}

}  // namespace isobit::codegen::plan
