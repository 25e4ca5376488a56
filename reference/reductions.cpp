// The evaluator's reductions. These only gather terms: operations.h and dot.h combine them.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "reference/dot.h"
#include "reference/evaluator.h"
#include "reference/memory.h"
#include "reference/operations.h"
#include "support/arithmetic.h"
#include "support/thread_pool.h"

namespace isobit::reference {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::VarId;

constexpr int64_t kProductsPerTask = int64_t{1} << 20;
constexpr int64_t kWeightsPerTask = int64_t{1} << 16;
constexpr int64_t kLinesPerTask = 32;
constexpr int64_t kShortReduction = 32;

VarId variable_of(const Node& reduction) { return static_cast<VarId>(reduction.value); }

Lanes as_lanes(std::span<const float> values) {
  Lanes lanes = Lanes::unset(static_cast<int>(values.size()));
  std::ranges::transform(values, lanes.begin(), as_word);
  return lanes;
}

// Whether the index is the variable, plus anything that doesn't vary with it.
bool counts_with(const language::Program& program, NodeId index, VarId variable) {
  const Node& node = program[index];
  if (node.op != Op::Add) return node.op == Op::Var;
  const bool on_left = program.depends_on(node.operands[0], variable);
  return on_left != program.depends_on(node.operands[1], variable) &&
         counts_with(program, node.operands[on_left ? 0 : 1], variable);
}

// Whether the load runs along adjacent elements as the variable does, on an axis that is as long.
bool is_contiguous(const Call& call, const Node& load, VarId variable, int64_t length) {
  if (load.op != Op::Load) return false;
  const TensorView& tensor = call.tensors[load.value];
  int moving_axes = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (!call.program.depends_on(load.operands[axis], variable)) continue;
    if (!counts_with(call.program, load.operands[axis], variable) || tensor.strides[axis] != 1 ||
        tensor.shape[axis] < length) {
      return false;
    }
    ++moving_axes;
  }
  return moving_axes == 1;
}

}  // namespace

int Evaluator::lanes_of(NodeId id) const {
  int lanes = 1;
  for (const VarId variable : program_.free_variables(id)) {
    lanes = std::max(lanes, variables_[variable].lanes.size());
  }
  return lanes;
}

bool Evaluator::repeats_previous_lane(NodeId id, int lane) const {
  return lane > 0 && std::ranges::all_of(program_.free_variables(id), [&](VarId variable) {
           return variables_[variable].lanes[lane] == variables_[variable].lanes[lane - 1];
         });
}

// Makes the node uniform, which frees the lanes for its own variable.
void Evaluator::bind_lane(Scope& scope, NodeId id, int lane) {
  for (const VarId variable : program_.free_variables(id)) {
    const Lanes& lanes = variables_[variable].lanes;
    if (lanes.size() > 1) scope.bind(variable, Lanes(lanes[lane]));
  }
}

Lanes Evaluator::run_reduction(NodeId id) {
  if (program_[id].op == Op::Fold) return fold(id);
  const int64_t extent = call_.extent_of(variable_of(program_[id]));
  const bool is_short = extent <= std::min<int64_t>(lanes_of(id), kShortReduction);
  return is_short ? reduce_term_by_term(id) : reduce_lane_by_lane(id);
}

// The candidates of one contest, best first, and then -1.
Lanes Evaluator::ranking(const language::Contest& contest) {
  struct Entrant {
    Word candidate;
    Word score;
  };
  std::vector<Entrant> entrants;
  const int64_t extent = call_.extent_of(contest.candidate);
  for (int64_t first = 0; first < extent; first += kMaxLanes) {
    const Lanes candidates = Lanes::counting(first, extent);
    Scope scope(*this);
    scope.bind(contest.candidate, candidates);
    const Lanes included = evaluate(contest.condition);
    const Lanes scores = evaluate(contest.score);
    for (int i = 0; i < candidates.size(); ++i) {
      if (included[i] != 0) entrants.push_back({candidates[i], scores[i]});
    }
  }
  const bool are_floats = program_[contest.score].type.kind == language::Type::Float;
  const auto beats = [&](Word a, Word b) {
    if (!are_floats) return a > b;
    return as_float(a) > as_float(b) || (std::isnan(as_float(b)) && !std::isnan(as_float(a)));
  };
  std::ranges::stable_sort(entrants, beats, &Entrant::score);
  Lanes order = Lanes::unset(static_cast<int>(entrants.size()) + 1);
  *std::ranges::transform(entrants, order.begin(), &Entrant::candidate).out = -1;
  return order;
}

Lanes Evaluator::terms_at(const Node& reduction, Lanes positions) {
  Scope scope(*this);
  scope.bind(variable_of(reduction), std::move(positions));
  const Lanes included = evaluate(reduction.operands[0]);
  const Word identity = identity_of(reduction);
  if (included.none()) return Lanes(identity);
  Lanes terms = evaluate(reduction.operands[1]);
  if (included.all()) return terms;
  Lanes chosen = Lanes::unset(included.size());
  for (int i = 0; i < chosen.size(); ++i) chosen.begin()[i] = included[i] ? terms[i] : identity;
  return chosen;
}

// For a few terms in many lanes.
Lanes Evaluator::reduce_term_by_term(NodeId id) {
  const Node& node = program_[id];
  std::vector<Lanes> rows(call_.extent_of(variable_of(node)));
  for (size_t k = 0; k < rows.size(); ++k) rows[k] = terms_at(node, Lanes(static_cast<Word>(k)));
  Lanes results = Lanes::unset(common_size(rows));
  std::vector<Word> terms(rows.size());
  for (int lane = 0; lane < results.size(); ++lane) {
    for (size_t k = 0; k < rows.size(); ++k) terms[k] = rows[k][lane];
    results.begin()[lane] = reduce(node, terms);
  }
  return results;
}

Lanes Evaluator::reduce_lane_by_lane(NodeId id) {
  const Node& node = program_[id];
  const int64_t extent = call_.extent_of(variable_of(node));
  Lanes results = Lanes::unset(lanes_of(id));
  std::vector<Word> terms(extent);
  for (int lane = 0; lane < results.size(); ++lane) {
    if (repeats_previous_lane(id, lane)) {
      results.begin()[lane] = results[lane - 1];
      continue;
    }
    Scope scope(*this);
    bind_lane(scope, id, lane);
    for (int64_t first = 0; first < extent; first += kMaxLanes) {
      const Lanes positions = Lanes::counting(first, extent);
      const Lanes row = terms_at(node, positions);
      for (int i = 0; i < positions.size(); ++i) terms[first + i] = row[i];
    }
    results.begin()[lane] = reduce(node, terms);
  }
  return results;
}

// Which terms count, and their two factors. Multiplying by 1 makes a fused step a plain addition.
std::array<Lanes, 3> Evaluator::fold_terms_at(const Node& fold, Lanes positions) {
  Scope scope(*this);
  scope.bind(variable_of(fold), std::move(positions));
  const Lanes included = evaluate(fold.operands[0]);
  if (included.none()) return {included, Lanes(), Lanes()};
  return {included, evaluate(fold.operands[1]),
          fold.operands.size() > 2 ? evaluate(fold.operands[2]) : Lanes(as_word(1))};
}

// With lanes enough to fill a Dot among the terms, all of them take each term together.
Lanes Evaluator::fold(NodeId id) {
  const Node& node = program_[id];
  const int64_t extent = call_.extent_of(variable_of(node));
  std::vector<float> totals(lanes_of(id));
  if (std::ssize(totals) >= std::min<int64_t>(extent, kDotWidth)) {
    for (int64_t k = 0; k < extent; ++k) {
      const auto [included, a, c] = fold_terms_at(node, Lanes(k));
      fold_lanes(totals, included, a, c);
    }
  } else {
    for (int lane = 0; lane < std::ssize(totals); ++lane) {
      Scope scope(*this);
      bind_lane(scope, id, lane);
      for (int64_t first = 0; first < extent; first += kMaxLanes) {
        const Lanes positions = Lanes::counting(first, extent);
        const auto [included, a, c] = fold_terms_at(node, positions);
        for (int i = 0; i < positions.size(); ++i) {
          fold_lanes({&totals[lane], 1}, Lanes(included[i]), Lanes(a[i]), Lanes(c[i]));
        }
      }
    }
  }
  return as_lanes(totals);
}

// Gives nothing if a row lies partly outside the tensor.
std::optional<Evaluator::OperandRows> Evaluator::rows_in_place(const Node& load, VarId variable,
                                                               int64_t length) {
  if (!is_contiguous(call_, load, variable, length)) return std::nullopt;
  const TensorView& tensor = call_.tensors[load.value];
  const auto offsets_at = [&](int64_t position) {
    Scope scope(*this);
    scope.bind(variable, Lanes(position));
    return locate(tensor, evaluate(load.operands));
  };
  const Lanes first = offsets_at(0);
  const Lanes last = offsets_at(length - 1);
  OperandRows operand;
  for (int lane = 0; lane < first.size(); ++lane) {
    if ((first[lane] == kNowhere) != (last[lane] == kNowhere)) return std::nullopt;
    if (first[lane] == kNowhere) {
      operand.storage.resize(length * size_of(tensor.dtype));
      operand.rows.push_back(operand.storage.data());
    } else {
      operand.rows.push_back(static_cast<const std::byte*>(tensor.data) + first[lane]);
    }
  }
  return operand;
}

// Of a load, masked or not, in which each index moves with either the lanes or the variable, as
// when a matrix is read down its columns. Each part of an address is then computed once.
std::optional<Evaluator::OperandRows> Evaluator::rows_gathered(NodeId id, VarId variable,
                                                               int64_t length) {
  const bool has_mask = is_masked(program_, program_[id]);
  const Node& load = program_[has_mask ? program_[id].operands[1] : id];
  if (load.op != Op::Load || length > kMaxLanes || size_of(load.type.dtype) != 2)
    return std::nullopt;
  std::vector<Lanes> across(load.operands.size());
  {
    Scope scope(*this);
    scope.bind(variable, Lanes(0));
    if (has_mask && lanes_of(program_[id].operands[0]) > 1) return std::nullopt;
    for (size_t axis = 0; axis < across.size(); ++axis) {
      const NodeId index = load.operands[axis];
      if (!program_.depends_on(index, variable)) across[axis] = evaluate(index);
      if (program_.depends_on(index, variable) && lanes_of(index) > 1) return std::nullopt;
    }
  }
  Scope scope(*this);
  scope.bind(variable, Lanes::counting(0, length));
  std::vector<Lanes> along(load.operands.size());
  for (size_t axis = 0; axis < along.size(); ++axis) {
    const NodeId index = load.operands[axis];
    if (program_.depends_on(index, variable)) along[axis] = evaluate(index);
  }
  const TensorView& tensor = call_.tensors[load.value];
  const Lanes included = has_mask ? evaluate(program_[id].operands[0]) : Lanes(1);
  const Lanes starts = locate(tensor, across);
  const Lanes steps = locate(tensor, along);

  OperandRows operand{.storage = std::vector<std::byte>(2 * length * starts.size())};
  for (int lane = 0; lane < starts.size(); ++lane) {
    std::byte* row = &operand.storage[2 * length * lane];
    operand.rows.push_back(row);
    if (starts[lane] == kNowhere) continue;
    const std::byte* start = static_cast<const std::byte*>(tensor.data) + starts[lane];
    for (int k = 0; k < length; ++k) {
      if (included[k] != 0 && steps[k] != kNowhere) std::memcpy(row + 2 * k, start + steps[k], 2);
    }
  }
  return operand;
}

// Writes some lanes of a long operand, as rows of `copy`, by an evaluator of its own. The lanes
// take turns within each stretch of the variable, so that what depends on it alone is computed
// once.
void Evaluator::write_formula(const TensorView& copy, NodeId id, VarId variable, int64_t first_lane,
                              int64_t last_lane) const {
  Evaluator own(call_);
  own.variables_ = variables_;
  own.clock_ = clock_;
  for (int64_t first = 0; first < copy.shape[1]; first += kMaxLanes) {
    const Lanes positions = Lanes::counting(first, copy.shape[1]);
    Scope outer(own);
    outer.bind(variable, positions);
    for (auto lane = static_cast<int>(first_lane); lane < last_lane; ++lane) {
      Scope inner(own);
      for (const VarId other : program_.free_variables(id)) {
        const Lanes& values = variables_[other].lanes;
        if (other != variable && values.size() > 1) inner.bind(other, Lanes(values[lane]));
      }
      store(copy, locate(copy, std::array{Lanes(lane), positions}), Lanes(1), own.evaluate(id));
    }
  }
}

Evaluator::OperandRows Evaluator::operand_rows(NodeId id, VarId variable, int64_t length) {
  if (auto in_place = rows_in_place(program_[id], variable, length)) return std::move(*in_place);
  if (auto gathered = rows_gathered(id, variable, length)) return std::move(*gathered);
  const std::array<int64_t, 2> shape{lanes_of(id), length};
  const DType dtype = program_[id].type.dtype;
  OperandRows operand{.storage = std::vector<std::byte>(shape[0] * shape[1] * size_of(dtype))};
  const auto copy = TensorView::compact(operand.storage.data(), dtype, shape);
  for (int lane = 0; lane < shape[0]; ++lane) {
    operand.rows.push_back(operand.storage.data() + lane * shape[1] * size_of(dtype));
  }
  if (copy.elements() >= kWeightsPerTask && !reduces(id)) {
    parallel_for(
        shape[0], std::max(kWeightsPerTask / length, kLinesPerTask),
        [&](int64_t first, int64_t last) { write_formula(copy, id, variable, first, last); });
    return operand;
  }
  for (int lane = 0; lane < shape[0]; ++lane) {
    Scope outer(*this);
    bind_lane(outer, id, lane);
    for (int64_t first = 0; first < shape[1]; first += kMaxLanes) {
      const std::array indices{Lanes(lane), Lanes::counting(first, shape[1])};
      Scope inner(*this);
      inner.bind(variable, indices[1]);
      store(copy, locate(copy, indices), Lanes(1), evaluate(id));
    }
  }
  return operand;
}

// If the Dot has a `where` that only cuts its end off, alike in all lanes: the terms that are left.
std::optional<int64_t> Evaluator::unmasked_length(const Node& dot) {
  const Node& a = program_[dot.operands[0]];
  const Node& b = program_[dot.operands[1]];
  const int64_t extent = call_.extent_of(variable_of(dot));
  if (!is_masked(program_, a) || !is_masked(program_, b) || a.operands[0] != b.operands[0] ||
      extent == 0 || extent > kMaxLanes) {
    return std::nullopt;
  }
  Scope scope(*this);
  scope.bind(variable_of(dot), Lanes(0));
  if (lanes_of(a.operands[0]) > 1) return std::nullopt;
  Scope all(*this);
  all.bind(variable_of(dot), Lanes::counting(0, extent));
  const Lanes included = evaluate(a.operands[0]);
  if (!std::ranges::is_sorted(included, std::greater())) return std::nullopt;
  return included.all() ? extent : std::ranges::count(included, 1);
}

Lanes Evaluator::dot(const Node& node) {
  // Zeros at the end change no unit's result, and without them the operands may be read in place.
  const std::optional<int64_t> unmasked = unmasked_length(node);
  const int64_t extent = unmasked.value_or(call_.extent_of(variable_of(node)));
  const bool goes_on = node.operands.size() > 2;
  if (extent == 0 && !goes_on) return Lanes(as_word(0));
  const Lanes start = goes_on ? evaluate(node.operands[2]) : Lanes(as_word(0));
  // A step of zeros may still flush or truncate what it goes on from.
  static constexpr float kZero = 0;
  const auto rows_of = [&](NodeId id) {
    if (extent == 0) return OperandRows{{&kZero}};
    return operand_rows(unmasked ? program_[id].operands[1] : id, variable_of(node), extent);
  };
  const DType dtype = program_[node.operands[0]].type.dtype;
  OperandRows a = rows_of(node.operands[0]);
  OperandRows b = rows_of(node.operands[1]);
  // Every unit's rule is symmetric.
  if (a.rows.size() > b.rows.size()) std::swap(a, b);
  if (std::ssize(b.rows) < start.size()) b.rows.assign(start.size(), +b.rows[0]);

  const int64_t lanes = std::ssize(b.rows);
  const int64_t count = std::max<int64_t>(extent, 1);
  std::vector<float> starts(lanes);
  for (int lane = 0; lane < lanes; ++lane) starts[lane] = as_float(start[lane]);
  const int64_t width = a.rows.size() == 1 ? kDotWidth : 1;
  std::vector<float> sums(lanes);
  const auto run_groups = [&](int64_t first_group, int64_t last_group) {
    for (int64_t lane = first_group * width; lane < last_group * width; lane += width) {
      const auto rows = std::span(b.rows).subspan(lane, std::min(width, lanes - lane));
      dot_rows(call_.unit, dtype, a.rows[width == 1 ? lane : 0], rows, count, &sums[lane],
               &starts[lane]);
    }
  };
  parallel_for(ceil_div(lanes, width), ceil_div(kProductsPerTask, count * kDotWidth), run_groups);
  return as_lanes(sums);
}

}  // namespace isobit::reference
