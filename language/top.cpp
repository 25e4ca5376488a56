#include "language/top.h"

#include <algorithm>

#include "language/limits.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// Each round is a reduction of its own in the generated code.
constexpr int64_t kMaxRounds = 32;
constexpr int64_t kLowWord = 0xffffffff;

// The same contest over a new variable, with `values` in place of other variables.
Contest restate(Program& program, const Contest& contest,
                std::unordered_map<VarId, NodeId> values = {}) {
  const VarId candidate = program.add_variable(program.variables[contest.candidate]);
  values[contest.candidate] = program.variable(candidate);
  return {candidate, substitute(program, contest.condition, values),
          substitute(program, contest.score, values), contest.span};
}

// Reduces `term` over the candidates that meet `test` too.
NodeId reduce(Program& program, Op op, const Contest& contest, NodeId test, NodeId term) {
  const NodeId both = program.apply(Op::Select, {contest.condition, test, program.boolean(false)});
  return program.add({op, {Type::Int}, contest.candidate, {both, term}, 0, contest.span});
}

NodeId by_counting(Program& program, const Contest& own, NodeId place) {
  const Contest rival = restate(program, own);
  const NodeId own_id = program.variable(own.candidate);
  const std::vector keys{sort_key(program, own.score), sort_key(program, rival.score)};
  const NodeId wins_ties = program.apply(Op::Less, {program.variable(rival.candidate), own_id});
  const NodeId beats = program.apply(
      Op::Select, {wins_ties, program.apply(Op::LessEqual, keys), program.apply(Op::Less, keys)});
  const NodeId ahead = reduce(program, Op::Sum, rival, beats, program.integer(1));
  const NodeId found =
      reduce(program, Op::MaxOf, own, program.apply(Op::Equal, {ahead, place}), own_id);
  return program.apply(Op::Max, {found, program.integer(-1)}, own.span);
}

// Each round takes the greatest entry that is below the last round's.
NodeId by_rounds(Program& program, const Contest& contest, NodeId place, int64_t rounds) {
  NodeId chosen = program.integer(kNoEntry);
  std::optional<NodeId> last;
  for (int64_t i = 0; i < rounds; ++i) {
    if (program.node_count() > kMaxOperations) {
      refuse_past_limit(program, contest.span, kMaxOperations, "operations");
    }
    const Contest round = restate(program, contest);
    const NodeId entry = entry_of(program, sort_key(program, round.score), round.candidate);
    const NodeId remains = last ? program.apply(Op::Less, {entry, *last}) : program.boolean(true);
    last = reduce(program, Op::MaxOf, round, remains, entry);
    chosen = program.apply(Op::Select,
                           {program.apply(Op::Equal, {place, program.integer(i)}), *last, chosen});
  }
  return candidate_of(program, chosen, contest.span);
}

// Folding may have left the node with less, as when no candidate meets the condition.
bool uses_all_its_variables(const Program& program, const Selection& selection) {
  const std::vector<VarId>& used = program.free_variables(selection.node);
  return program[selection.node].op != Op::Const &&
         std::ranges::includes(used, row_variables(program, selection.contest)) &&
         std::ranges::includes(used, program.free_variables(selection.place));
}

}  // namespace

NodeId sort_key(Program& program, NodeId score) {
  if (program[score].type.kind == Type::Int) return score;
  constexpr int64_t kSign = int64_t{1} << 31;
  const NodeId sign = program.integer(kSign);
  const NodeId bits = program.apply(Op::Bits, {score});
  const NodeId positive = program.apply(Op::Less, {bits, sign});
  const NodeId key =
      program.apply(Op::Select, {positive, bits, program.apply(Op::Sub, {sign, bits})});
  const NodeId is_number = program.apply(Op::Equal, {score, score});
  return program.apply(Op::Select, {is_number, key, program.integer(-kSign)});
}

NodeId entry_of(Program& program, NodeId key, VarId candidate) {
  const NodeId high = program.apply(Op::Shl, {key, program.integer(32)});
  const NodeId low =
      program.apply(Op::Sub, {program.integer(kLowWord), program.variable(candidate)});
  return program.apply(Op::Or, {high, low});
}

NodeId candidate_of(Program& program, NodeId entry, Span span) {
  const NodeId low_word = program.integer(kLowWord);
  const NodeId candidate =
      program.apply(Op::Sub, {low_word, program.apply(Op::And, {entry, low_word})});
  const NodeId is_absent = program.apply(Op::Equal, {entry, program.integer(kNoEntry)});
  return program.apply(Op::Select, {is_absent, program.integer(-1), candidate}, span);
}

std::vector<VarId> row_variables(const Program& program, const Contest& contest) {
  std::vector<VarId> variables;
  std::ranges::set_union(program.free_variables(contest.condition),
                         program.free_variables(contest.score), std::back_inserter(variables));
  std::erase(variables, contest.candidate);
  return variables;
}

NodeId Selections::select(const Contest& contest, NodeId place, bool place_is_loaded) {
  // A let's indices are never loaded.
  if (place_is_loaded) {
    selections_.push_back({by_counting(program_, contest, place), contest, place});
    return selections_.back().node;
  }

  const size_t id = program_.lets.size();
  Let let{.name = fmt::format("top{}", id), .span = contest.span};
  Node use{Op::Let, {Type::Int}, static_cast<int64_t>(id), {}, 0, contest.span};
  std::unordered_map<VarId, NodeId> parameters;
  for (const VarId variable : row_variables(program_, contest)) {
    let.parameters.push_back(program_.add_variable({program_.variables[variable].name}));
    parameters[variable] = program_.variable(let.parameters.back());
    use.operands.push_back(program_.variable(variable));
  }
  let.parameters.push_back(program_.add_variable({"place"}));
  use.operands.push_back(place);

  const Contest own = restate(program_, contest, std::move(parameters));
  const NodeId own_place = program_.variable(let.parameters.back());
  let.body = by_counting(program_, own, own_place);
  lets_[selections_.size()] = id;
  selections_.push_back({let.body, own, own_place});
  program_.lets.push_back(std::move(let));
  return program_.add(std::move(use));
}

void Selections::shorten() {
  const auto is_at_most = [&](VarId variable, int64_t limit) {
    const auto extent = program_.variables[variable].extent;
    return extent && program_.constant(*extent).value_or(limit + 1) <= limit;
  };
  for (size_t i = 0; i < selections_.size(); ++i) {
    Selection& selection = selections_[i];
    const Contest& contest = selection.contest;
    const auto place = static_cast<VarId>(program_[selection.place].value);
    if (lets_.contains(i) && program_[contest.score].type.kind == Type::Float &&
        is_at_most(contest.candidate, kMostEntries) && is_at_most(place, kMaxRounds)) {
      selection.passes = static_cast<int>(*program_.constant(*program_.variables[place].extent));
      selection.node = by_rounds(program_, contest, selection.place, selection.passes);
      program_.lets[lets_[i]].body = selection.node;
    }
    if (uses_all_its_variables(program_, selection)) program_.selections.push_back(selection);
  }
}

}  // namespace isobit::language
