#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "codegen/plan/block_folds.h"
#include "codegen/plan/extents.h"
#include "codegen/plan/formulas.h"
#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"
#include "codegen/plan/passes.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

using language::Let;

// The heaviest thing that one evaluation of a let does.
enum class Work { Scalar, Reduction, Dot };

// A let of scalars is stored if it has this many operations, and reductions would repeat each this
// many times: the rounds of a `top`, or the Folds of a row's elements.
constexpr size_t kCostlyOperations = 24;
constexpr int kManyPasses = 4;
// A chain whose calls multiply is cut where it has this many, as after three stages of a butterfly.
constexpr int kManyCalls = 8;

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
      const bool multiplies = node.op == Op::Dot || block_dot(program, id);
      work = std::max(work, multiplies ? Work::Dot : Work::Reduction);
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

// Counting those of the lets that it calls.
bool is_costly(const Program& program, const Let& let) {
  size_t operations = 0;
  for (std::vector<NodeId> bodies{let.body}; !bodies.empty() && operations < kCostlyOperations;) {
    const std::vector<NodeId> nodes = nodes_of(program, bodies.back());
    bodies.pop_back();
    for (const NodeId id : nodes) {
      if (program[id].op == Op::Let) bodies.push_back(program.lets[program[id].value].body);
      if (program[id].type.kind == language::Type::Float || program[id].op == Op::Let) ++operations;
    }
  }
  return operations >= kCostlyOperations;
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
  int calls = 0;
  int passes = 0;                  // The most calls that one store has inside reductions.
  bool feeds_dot = false;          // Other than as weights that a main loop can compute.
  bool outside_dot_stage = false;  // Some call is where a Dot can't be.
  bool is_folded = false;          // Some call varies with the index of a Fold.
};

bool varies_with_fold(const Program& program, const Sites& sites, NodeId call) {
  return std::ranges::any_of(sites, [&](const auto& entry) {
    const language::Node& node = program[entry.first];
    return node.op == Op::Fold && program.depends_on(call, static_cast<VarId>(node.value));
  });
}

// How often a call runs, if it is one for each block of the store's rows and holds no Dot.
std::optional<double> runs_by_block(const Program& program, const Store& store, NodeId call,
                                    Work work) {
  if (work != Work::Reduction) return std::nullopt;
  const std::optional<NodeId> quotient = column_block(program, store, call);
  if (!quotient || program.free_variables(call) != store.variables || has_dot(program, store)) {
    return std::nullopt;
  }
  const std::span<const VarId> variables = store.variables;
  const auto length = static_cast<double>(as_quotient(program, *quotient)->divisor);
  return volume(program, variables.first(variables.size() - 1)) *
         std::ceil(volume(program, variables.last(1)) / length);
}

// Whether the call would be a formula of codes that varies with the store's columns.
bool may_be_weights(const Program& program, const Store& store, const Sites& sites, NodeId call) {
  if (store.variables.empty() || !program.depends_on(call, store.variables.back())) return false;
  const NodeId body = program.lets[program[call].value].body;
  return !varies_with_fold(program, sites, call) && is_formula_of_codes(program, body);
}

Demand demand_for(const Program& program, int let, Work work) {
  Demand demand;
  for (const Store& store : program.stores) {
    double evaluations = 0;
    int passes = 0;
    const Sites sites = find_sites(program, store);
    for (const auto& [id, site] : sites) {
      if (!calls(program, id, let)) continue;
      ++demand.calls;
      demand.is_folded |= varies_with_fold(program, sites, id);
      evaluations += runs_by_block(program, store, id, work).value_or(site.evaluations);
      passes += site.in_reduction ? 1 : 0;
      demand.feeds_dot |= site.is_dot_operand && !may_be_weights(program, store, sites, id);
      demand.outside_dot_stage |= site.in_reduction || is_scatter(program, store) ||
                                  program.free_variables(id).size() < store.variables.size();
    }
    demand.total += evaluations;
    demand.passes = std::max(demand.passes, passes);
    demand.in_one_store = std::max(demand.in_one_store, evaluations);
  }
  return demand;
}

// Nothing if the let should be inlined.
std::optional<std::string_view> reason_to_store(const Program& program, int index, Work work) {
  const Let& let = program.lets[index];
  if (!let.multiplies && !can_store(program, let)) return std::nullopt;
  const Demand demand = demand_for(program, index, work);
  if (let.multiplies && demand.calls >= kManyCalls) {
    return "the lets below it use it at many indices, and each would compute it again";
  }
  const double size = volume(program, let.parameters);
  // Of a let that is used only in part, split_stores() stores just that part.
  if (!can_store(program, let) || demand.total < size) return std::nullopt;
  const Op op = program[let.body].op;
  if (demand.feeds_dot && op != Op::Load && op != Op::Let) {
    return "a dot reads it, and a matrix unit takes its operands from memory";
  }
  if (work == Work::Dot) {
    if (demand.outside_dot_stage) {
      return "it holds a dot, and is used in a reduction, in a scatter or for many elements";
    }
    if (demand.total > size) return "it holds a dot, which its uses would compute more than once";
  } else if (work == Work::Scalar) {
    if ((demand.passes >= kManyPasses || demand.is_folded) &&
        demand.in_one_store >= kManyPasses * size && is_costly(program, let)) {
      return "it is costly, and reductions would compute each value many times";
    }
  } else if (demand.in_one_store > size) {
    // Two stores may each compute it, for they can then share a launch.
    return "it holds a reduction, which its uses would compute more than once";
  } else if (demand.is_folded) {
    return "one thread takes all the terms of a fold, so only stored ones are computed in parallel";
  }
  return std::nullopt;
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

NodeId body_at(Program& program, const Let& let, NodeId call) {
  std::unordered_map<VarId, NodeId> arguments;
  for (size_t i = 0; i < let.parameters.size(); ++i) {
    arguments[let.parameters[i]] = program[call].operands[i];
  }
  return substitute(program, let.body, arguments);
}

// A store that needs each value for one block of a row computes them itself, so that it can share
// their launch: a quantisation makes its scales and its codes together.
TensorId store_let(Program& program, int index, Work work) {
  const Let& let = program.lets[index];
  const double size = volume(program, let.parameters);
  for (Store& store : program.stores) {
    store = rewrite(program, store, [&](NodeId, NodeId id) {
      const auto runs =
          calls(program, id, index) ? runs_by_block(program, store, id, work) : std::nullopt;
      return runs && *runs <= size ? body_at(program, let, id) : id;
    });
  }
  const TensorId tensor = add_temporary(program, let.name, let.parameters, let.body);
  program.stores.back().span = let.span;
  replace_calls(program, index, [&](NodeId call) {
    return read_temporary(program, tensor, program[call].operands, call);
  });
  return tensor;
}

void inline_let(Program& program, int index) {
  replace_calls(program, index,
                [&](NodeId call) { return body_at(program, program.lets[index], call); });
}

}  // namespace

void resolve_lets(Program& program, Notes& notes) {
  const std::vector<int> callers = count_callers(program);
  std::vector<Work> work;
  work.reserve(program.lets.size());
  for (const Let& let : program.lets) work.push_back(work_of(program, let, work, callers));
  // A let calls only earlier ones, so by its turn all of its calls are in the stores.
  for (int let = static_cast<int>(program.lets.size()) - 1; let >= 0; --let) {
    tighten_extents(program, let);
    if (const auto reason = reason_to_store(program, let, work[let])) {
      const TensorId tensor = store_let(program, let, work[let]);
      notes.push_back({program.lets[let].span,
                       fmt::format("`{}` is stored, as {}", program.lets[let].name, *reason),
                       tensor});
    } else {
      inline_let(program, let);
    }
  }
  program.lets.clear();
}

}  // namespace isobit::codegen::plan
