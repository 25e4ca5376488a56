// Finds the best K of a `top`'s N candidates by a tournament, in stored steps.
//
// A candidate's entry is one Int that orders it among the others (language/top.h). The candidates
// are dealt into groups of B, and the K best all lie in the K groups whose own best are highest.
// So it takes each group's greatest entry, finds the best K of those in the same way, and sorts the
// K * B members of their groups. With two such rounds and B near the cube root of N / K, every
// list that is sorted has about K * B entries, and only the first step reads all N.
#include <algorithm>
#include <bit>
#include <set>
#include <unordered_map>
#include <utility>

#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"
#include "codegen/plan/passes.h"
#include "isobit/tensor.h"
#include "language/top.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

using language::Selection;
using language::Type;

// A list this short is sorted by comparing all pairs.
constexpr int64_t kShortList = 1024;
// A longer one is sorted so in runs of this length, which are then merged in pairs.
constexpr int64_t kRun = 128;
// One block reads this many scores in about the time that a tournament's launches take.
constexpr int64_t kMostScoresInPasses = 1 << 18;
constexpr int kRounds = 2;
// The number of groups is a multiple of this, so that vectors of them are aligned.
constexpr int64_t kGroupMultiple = 16;
constexpr int64_t kKeys = int64_t{1} << 32;

// The nodes that the roots reach, through lets too.
std::set<NodeId> reach_through_lets(const Program& program, std::vector<NodeId> pending) {
  std::set<NodeId> found;
  while (!pending.empty()) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (!found.insert(id).second) continue;
    std::ranges::copy(program[id].operands, std::back_inserter(pending));
    if (program[id].op == Op::Let) pending.push_back(program.lets[program[id].value].body);
  }
  return found;
}

class Tournament {
 public:
  Tournament(Program& program, const Selection& selection)
      : program_(program),
        selection_(selection),
        contest_(selection.contest),
        rows_(language::row_variables(program, contest_)),
        candidates_(*program.variables[contest_.candidate].extent),
        none_(program.integer(language::kNoEntry)) {}

  bool is_worthwhile() const {
    const auto count = program_.constant(candidates_);
    if (!count) return true;
    const int64_t passes = selection_.passes;
    return *count > kShortList && (passes == 0 || passes * *count > kMostScoresInPasses);
  }

  // Why there can be none.
  std::optional<std::string_view> obstacle() {
    const auto has_extent = [&](VarId row) { return program_.variables[row].extent.has_value(); };
    if (!key()) return "its scores are integers that may span more than 32 bits";
    if (program_.constant(candidates_) > language::kMostEntries) return "it has 2^32 candidates";
    if (!std::ranges::all_of(rows_, has_extent)) return "an index of its scores has no known range";
    if (rows_.size() + 2 > kMaxRank) return "its scores vary with too many indices";
    return std::nullopt;
  }

  // Adds the stores, and returns the node that stands for the selection.
  NodeId hold() {
    const NodeId fits = apply(Op::LessEqual, candidates_, number(language::kMostEntries));
    if (!program_.constant(fits)) {
      program_.requirements.push_back({fits, "a `top` of fewer than 2^32 candidates"});
    }
    places_ = count_places();
    width_ = choose_width();
    const List best = best_of(entries(), {});
    const NodeId place = selection_.place;
    const NodeId entry = select(apply(Op::LessEqual, number(0), place), at(best, place), none_);
    return language::candidate_of(program_, entry, contest_.span);
  }

 private:
  // The entries of one row, in terms of `rows_`.
  struct List {
    NodeId length = 0;
    std::function<NodeId(NodeId position)> entry;  // Of a position in range.
    bool is_stored = true;
  };

  NodeId number(int64_t value) { return program_.integer(value); }
  NodeId apply(Op op, NodeId a, NodeId b) { return program_.apply(op, {a, b}, contest_.span); }
  NodeId select(NodeId test, NodeId a, NodeId b) {
    return program_.apply(Op::Select, {test, a, b}, contest_.span);
  }
  NodeId divide_up(NodeId a, NodeId b) {
    return apply(Op::Div, apply(Op::Add, a, apply(Op::Sub, b, number(1))), b);
  }
  NodeId scale_add(NodeId a, NodeId factor, NodeId b) {
    return apply(Op::Add, apply(Op::Mul, a, factor), b);
  }
  NodeId index_below(NodeId extent) {
    return program_.variable(program_.add_variable({"position", extent}));
  }
  NodeId reduce(Op op, NodeId index, NodeId condition, NodeId term) {
    return program_.add(
        {op, {Type::Int}, program_[index].value, {condition, term}, 0, contest_.span});
  }
  NodeId at(const List& list, NodeId position) {
    return select(apply(Op::Less, position, list.length), list.entry(position), none_);
  }

  TensorId store(const std::string& name, const std::vector<NodeId>& indices, NodeId value) {
    std::vector<VarId> variables;
    std::unordered_map<VarId, NodeId> renamed;
    for (const VarId row : rows_) {
      variables.push_back(program_.add_variable(program_.variables[row]));
      renamed[row] = program_.variable(variables.back());
    }
    for (const NodeId index : indices)
      variables.push_back(static_cast<VarId>(program_[index].value));
    const TensorId tensor =
        add_temporary(program_, name, variables, substitute(program_, value, renamed));
    program_.stores.back().span = contest_.span;
    return tensor;
  }

  NodeId load(TensorId tensor, const std::vector<NodeId>& indices) {
    std::vector<NodeId> all = variable_nodes(program_, rows_);
    all.insert(all.end(), indices.begin(), indices.end());
    return read_temporary(program_, tensor, std::move(all), none_);
  }

  List store_list(const std::string& name, NodeId length,
                  const std::function<NodeId(NodeId)>& entry) {
    const NodeId index = index_below(length);
    const TensorId tensor = store(name, {index}, entry(index));
    return {length, [this, tensor](NodeId position) { return load(tensor, {position}); }};
  }

  // A signed word that orders the scores, if there is one.
  std::optional<NodeId> key() {
    const NodeId score = contest_.score;
    if (program_[score].type.kind == Type::Float) return language::sort_key(program_, score);
    const auto [least, most] = Intervals(program_)[score];
    if (static_cast<uint64_t>(most) - static_cast<uint64_t>(least) >= kKeys) return std::nullopt;
    return apply(Op::Sub, apply(Op::Sub, score, number(least)), number(kKeys / 2));
  }

  // A score that holds a reduction is computed once, whatever reads it and wherever.
  List entries() {
    const NodeId entry =
        select(contest_.condition, language::entry_of(program_, *key(), contest_.candidate), none_);
    const auto of_candidate = [this, entry](NodeId position) {
      return substitute(program_, entry, {{contest_.candidate, position}});
    };
    const bool reduces = std::ranges::any_of(reach_through_lets(program_, {entry}), [&](NodeId id) {
      return is_reduction(program_[id].op);
    });
    if (reduces) return store_list("top_entries", candidates_, of_candidate);
    return {candidates_, of_candidate, false};
  }

  // K, or N if nothing bounds the place.
  NodeId count_places() {
    const language::Node& place = program_[selection_.place];
    if (place.op == Op::Var) return program_.variables[place.value].extent.value_or(candidates_);
    const int64_t most = Intervals(program_)[selection_.place].most;
    return most < language::kMostEntries ? number(std::max<int64_t>(most, 0) + 1) : candidates_;
  }

  // B. Each call evaluates it if a size is dyn, so it has just a few steps.
  NodeId choose_width() {
    NodeId width = number(4);
    for (const int64_t wider : {16, 64, 256}) {
      const NodeId threshold = apply(Op::Mul, places_, number(wider * wider * wider / 8));
      width = select(apply(Op::Less, candidates_, threshold), width, number(wider));
    }
    return width;
  }

  // The first K entries in order. `earlier` has the number of groups in each earlier round.
  // Neighbours go to different groups, so that the threads of a wave read neighbours.
  List best_of(const List& list, std::vector<NodeId> earlier) {
    const NodeId shortest = apply(Op::Max, apply(Op::Mul, places_, width_), number(kShortList));
    if (earlier.size() == kRounds || places_ == candidates_ ||
        program_.constant(apply(Op::Less, shortest, list.length)) == 0) {
      return sorted(list.is_stored ? list : store_list("top_entries", list.length, list.entry));
    }
    const NodeId multiple = number(kGroupMultiple);
    const NodeId groups =
        apply(Op::Mul, multiple, divide_up(list.length, apply(Op::Mul, multiple, width_)));
    const List peaks = store_list("top_peaks", groups, [&](NodeId group) {
      const NodeId member = index_below(width_);
      const NodeId position = scale_add(member, groups, group);
      return reduce(Op::MaxOf, member, apply(Op::Less, position, list.length),
                    list.entry(position));
    });
    earlier.push_back(groups);
    const List winners = best_of(peaks, earlier);
    const auto finalist = [&](NodeId index) {
      const NodeId winner = winners.entry(apply(Op::Div, index, width_));
      NodeId group = language::candidate_of(program_, winner, contest_.span);
      for (const NodeId count : earlier) group = apply(Op::Mod, group, count);
      const NodeId position = scale_add(apply(Op::Mod, index, width_), groups, group);
      return select(apply(Op::Equal, winner, none_), none_, at(list, position));
    };
    return sorted(store_list("top_finalists", apply(Op::Mul, winners.length, width_), finalist));
  }

  // The first K entries in order.
  List sorted(const List& list) {
    const bool is_long = program_.constant(list.length) > kShortList;
    NodeId length = is_long ? number(kRun) : list.length;
    NodeId runs = is_long ? divide_up(list.length, length) : number(1);
    TensorId tensor = sort_runs(list, runs, length);
    length = apply(Op::Min, length, places_);
    for (int64_t longest = kRun; program_.constant(runs) != 1; longest *= 2) {
      tensor = merge_pairs(tensor, program_.constant(length).value_or(longest));
      const std::vector<NodeId>& shape = program_.tensors[tensor].shape;
      std::tie(runs, length) = std::pair(shape[rows_.size()], shape.back());
    }
    return {length, [this, tensor](NodeId place) { return load(tensor, {number(0), place}); }};
  }

  // An entry's place in its run is the number of greater ones. Only absent entries are equal.
  TensorId sort_runs(const List& list, NodeId runs, NodeId length) {
    const auto member = [&](NodeId run, NodeId index) {
      return program_.constant(runs) == 1 ? list.entry(index)
                                          : at(list, scale_add(run, length, index));
    };
    NodeId run = index_below(runs);
    NodeId own = index_below(length);
    const NodeId rival = index_below(length);
    const NodeId loses = apply(Op::Less, member(run, own), member(run, rival));
    const TensorId ranks = store("top_ranks", {run, own}, reduce(Op::Sum, rival, loses, number(1)));

    run = index_below(runs);
    const NodeId place = index_below(apply(Op::Min, length, places_));
    own = index_below(length);
    const NodeId belongs = apply(Op::Equal, load(ranks, {run, own}), place);
    return store("top_sorted", {run, place}, reduce(Op::MaxOf, own, belongs, member(run, own)));
  }

  // Each place of a merged run finds, by halving, how many before it come from the first of the
  // pair. No run is longer than `longest`.
  TensorId merge_pairs(TensorId from, int64_t longest) {
    const NodeId runs = program_.tensors[from].shape[rows_.size()];
    const NodeId length = program_.tensors[from].shape.back();
    const NodeId pair = index_below(divide_up(runs, number(2)));
    const NodeId place = index_below(apply(Op::Min, apply(Op::Mul, number(2), length), places_));
    const auto entry = [&](int side, NodeId position) {
      const NodeId run = scale_add(pair, number(2), number(side));
      const NodeId exists =
          apply(Op::And, apply(Op::Less, run, runs), apply(Op::Less, position, length));
      return select(exists, load(from, {run, position}), none_);
    };
    NodeId taken = number(0);
    for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(longest)); step > 0; step /= 2) {
      const NodeId more = apply(Op::Add, taken, number(step));
      const NodeId leads = apply(Op::Less, entry(1, apply(Op::Sub, place, more)),
                                 entry(0, apply(Op::Sub, more, number(1))));
      taken = select(apply(Op::And, apply(Op::LessEqual, more, place), leads), more, taken);
    }
    return store("top_sorted", {pair, place},
                 apply(Op::Max, entry(0, taken), entry(1, apply(Op::Sub, place, taken))));
  }

  Program& program_;
  const Selection& selection_;
  const language::Contest& contest_;
  std::vector<VarId> rows_;
  NodeId candidates_;
  NodeId none_;
  NodeId places_ = 0;
  NodeId width_ = 0;
};

}  // namespace

void hold_tournaments(Program& program, Notes& notes) {
  const std::vector<Selection> selections = std::exchange(program.selections, {});
  if (selections.empty()) return;
  std::vector<NodeId> roots;
  for (const Store& store : program.stores) {
    std::ranges::copy(roots_of(store), std::back_inserter(roots));
  }
  const std::set<NodeId> live = reach_through_lets(program, std::move(roots));

  std::unordered_map<NodeId, NodeId> replacements;
  for (const Selection& selection : selections) {
    Tournament tournament(program, selection);
    if (!live.contains(selection.node) || !tournament.is_worthwhile()) continue;
    if (const auto obstacle = tournament.obstacle()) {
      notes.push_back({selection.contest.span,
                       fmt::format("this `top` is slow for many candidates, as {}", *obstacle)});
      continue;
    }
    replacements[selection.node] = tournament.hold();
    notes.push_back({selection.contest.span,
                     "this `top` may have many candidates, so it narrows them down in steps, and "
                     "stores each"});
  }

  const Edit replace = [&](NodeId old, NodeId id) {
    return replacements.contains(old) ? replacements.at(old) : id;
  };
  for (language::Let& let : program.lets) {
    const Store body{.condition = program.boolean(true), .value = let.body};
    let.body = rewrite(program, body, replace).value;
  }
  for (Store& store : program.stores) store = rewrite(program, store, replace);
}

}  // namespace isobit::codegen::plan
