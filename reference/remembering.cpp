// What the evaluator keeps, so that its time follows the work that a kernel describes: the values
// of lets, of long reductions and of the contests of a `top`, each under what decides it.
#include <algorithm>
#include <set>

#include "language/loops.h"
#include "language/top.h"
#include "reference/evaluator.h"

namespace isobit::reference {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::VarId;

constexpr int64_t kLongReduction = 64;
constexpr size_t kMostWords = size_t{1} << 22;

// Apart from the numbers of nodes.
Word key_of_let(int64_t id) { return ~id; }

bool is_loaded_index(const language::Program& program, NodeId id) {
  return program[id].type.kind == language::Type::Int &&
         std::ranges::any_of(reachable(program, {&id, 1}), [&](NodeId part) {
           return program[part].op == Op::Load || program[part].op == Op::Let;
         });
}

}  // namespace

Lanes Evaluator::Memo::find(std::vector<Word> key, FunctionRef<Lanes()> compute) {
  if (const auto known = values.find(key); known != values.end()) return known->second;
  Lanes value = compute();
  words += key.size() + value.size();
  values.emplace(std::move(key), value);
  return value;
}

Lanes Evaluator::remember(std::vector<Word> key, FunctionRef<Lanes()> compute) {
  return remembered_.find(std::move(key), [&] {
    if (remembered_.words > kMostWords) remembered_ = {};
    return compute();
  });
}

// There is always room for what one row needs. Else each row might have to compute all of a chain.
void Evaluator::forget_if_full() {
  most_words_in_row_ = std::max(most_words_in_row_, let_rows_.words - words_before_row_);
  if (let_rows_.words > std::max(kMostWords, 4 * most_words_in_row_)) let_rows_ = {};
  words_before_row_ = let_rows_.words;
}

Lanes Evaluator::call_let(const Node& node) {
  const language::Let& let = program_.lets[node.value];
  const std::vector<Lanes> arguments = evaluate(node.operands);
  if (let.multiplies && !arguments.empty()) return look_up_let(node.value, arguments);
  if (!let.multiplies && !let_reduces_[node.value]) return run_let(let, arguments);

  std::vector<Word> key{key_of_let(node.value)};
  for (const Lanes& argument : arguments) {
    key.push_back(argument.size());
    key.insert(key.end(), argument.begin(), argument.end());
  }
  return remember(std::move(key), [&] { return run_let(let, arguments); });
}

// Computes the let a row at a time, as if it were a store, whatever order its callers read it in.
// Only a lane that is excluded can be outside its extents.
Lanes Evaluator::look_up_let(int64_t id, std::span<const Lanes> arguments) {
  const language::Let& let = program_.lets[id];
  std::vector<int64_t> extents;
  extents.reserve(let.parameters.size());
  for (const VarId parameter : let.parameters) extents.push_back(call_.extent_of(parameter));

  Lanes values = Lanes::unset(common_size(arguments));
  std::vector<Word> key(arguments.size() + 1, key_of_let(id));
  std::vector<Word> last_key;
  Lanes row;
  for (int lane = 0; lane < values.size(); ++lane) {
    bool is_inside = true;
    for (size_t axis = 0; axis < arguments.size(); ++axis) {
      key[axis + 1] = arguments[axis][lane];
      is_inside &= key[axis + 1] >= 0 && key[axis + 1] < extents[axis];
    }
    values.begin()[lane] = 0;
    if (!is_inside) continue;
    const auto place = static_cast<int>(key.back() % kMaxLanes);
    key.back() -= place;
    if (key != last_key) {
      last_key = key;
      row = let_rows_.find(key, [&] {
        std::vector<Lanes> indices(key.begin() + 1, key.end());
        indices.back() = Lanes::counting(key.back(), extents.back());
        return run_let(let, indices);
      });
    }
    values.begin()[lane] = row[place];
  }
  return values;
}

const Evaluator::Inputs& Evaluator::inputs_of(NodeId reduction) {
  const auto [entry, is_new] = inputs_.try_emplace(reduction);
  Inputs& inputs = entry->second;
  if (!is_new) return inputs;
  // Operands have lower ids, so a loop is met before all that is inside it.
  std::set<VarId> loops;
  std::set<NodeId, std::greater<>> open{reduction};
  for (const NodeId id : open) {
    const Node& node = program_[id];
    const auto is_loop = [&](VarId variable) { return loops.contains(variable); };
    if (id != reduction && std::ranges::none_of(program_.free_variables(id), is_loop)) {
      if (program_.free_variables(id).empty()) continue;
      if (node.op == Op::Var || is_loaded_index(program_, id)) {
        inputs.nodes.push_back(id);
        continue;
      }
    }
    if (is_reduction(node.op)) {
      for (const VarId variable : bound_variables(program_, node)) loops.insert(variable);
      inputs.is_long |=
          id != reduction || call_.extent_of(static_cast<VarId>(node.value)) >= kLongReduction;
    }
    open.insert(node.operands.begin(), node.operands.end());
  }
  return inputs;
}

// A reduction comes round again for each piece of a long row, and wherever a loaded index repeats,
// as in total[row[m]]. Where the lanes differ in anything else, they are better run together.
Lanes Evaluator::recall_reduction(NodeId id) {
  if (is_inside_loop(program_, id)) return run_reduction(id);
  const Inputs& inputs = inputs_of(id);
  if (!inputs.is_long) return run_reduction(id);
  const auto may_repeat = [&](NodeId input) {
    return program_[input].op != Op::Var || lanes_of(input) == 1;
  };
  if (!std::ranges::all_of(inputs.nodes, may_repeat)) return run_reduction(id);

  const std::vector<Lanes> values = evaluate(inputs.nodes);
  Lanes results = Lanes::unset(common_size(values));
  for (int lane = 0; lane < results.size(); ++lane) {
    std::vector<Word> key{id};
    for (const Lanes& value : values) key.push_back(value[lane]);
    results.begin()[lane] = remember(std::move(key), [&] {
      Scope scope(*this);
      bind_lane(scope, id, lane);
      return run_reduction(id);
    })[0];
  }
  return results;
}

Lanes Evaluator::find_top(const language::Selection& selection) {
  const Lanes places = evaluate(selection.place);
  const std::vector<VarId> rows = language::row_variables(program_, selection.contest);
  Lanes found = Lanes::unset(lanes_of(selection.node));
  for (int lane = 0; lane < found.size(); ++lane) {
    std::vector<Word> key{selection.node};
    for (const VarId row : rows) key.push_back(variables_[row].lanes[lane]);
    const Lanes order = remember(std::move(key), [&] {
      Scope scope(*this);
      bind_lane(scope, selection.node, lane);
      return ranking(selection.contest);
    });
    const bool is_taken = places[lane] >= 0 && places[lane] < order.size();
    found.begin()[lane] = is_taken ? order[static_cast<int>(places[lane])] : -1;
  }
  return found;
}

}  // namespace isobit::reference
