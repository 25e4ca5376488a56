#include "language/prover.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "language/limits.h"

namespace isobit::language {
namespace {

// In steps of about a tenth of a microsecond.
constexpr int64_t kBudgetPerQuestion = 200'000;
constexpr int64_t kBudgetPerKernel = 5'000'000;

constexpr double kAnyInt = 0x1p63;
// Arithmetic whose result stays below this didn't wrap, whatever the doubles' rounding.
constexpr double kExact = 0x1p62;

// 2^count, if a shift by `count` is a plain multiplication or division.
std::optional<int64_t> shift_factor(std::optional<int64_t> count) {
  if (!count || *count < 0 || *count > 61) return std::nullopt;
  return int64_t{1} << *count;
}

}  // namespace

bool Prover::implies(NodeId facts, NodeId goal) {
  if (exhausted()) return false;
  budget_ = kBudgetPerQuestion;
  const bool proved = refute({{facts, opposite(goal)}});
  spent_ += kBudgetPerQuestion - budget_;
  return proved;
}

bool Prover::exhausted() const { return spent_ > kBudgetPerKernel; }

bool Prover::refute(Branch branch) {
  while (!branch.pending.empty() && --budget_ > 0) {
    const NodeId fact = branch.pending.back();
    branch.pending.pop_back();
    if (branch.seen.insert(fact).second) assume(branch, fact);
  }
  if (is_infeasible(branch.nonnegative, budget_)) return true;
  budget_ -= static_cast<int64_t>(branch.seen.size());
  if (branch.choices.empty() || budget_ < 0) return false;

  // The goal was taken first, so the first choices are the likeliest to matter.
  const auto [first, second] = branch.choices.front();
  branch.choices.erase(branch.choices.begin());
  Branch other = branch;
  branch.pending.push_back(first);
  other.pending.push_back(second);
  return refute(std::move(branch)) && refute(std::move(other));
}

void Prover::assume(Branch& branch, NodeId fact) {
  if (program_.constant(fact) == 0) return branch.nonnegative.push_back({{}, -1});
  if (!traits_[fact].guards) return;
  const Node node = program_[fact];
  const NodeId a = node.operands.front();
  const NodeId b = node.operands.back();
  switch (node.op) {
    case Op::Less:
    case Op::LessEqual:
      return assume_ordered(branch, a, b, node.op == Op::Less ? 1 : 0);
    case Op::Equal:
      return branch.pending.push_back(both(at_most(a, b), at_most(b, a)));
    case Op::Not:
      return branch.pending.push_back(negation(a));
    case Op::And:
      branch.pending.push_back(a);
      return branch.pending.push_back(b);
    case Op::Or:
      if (traits_[a].guards && traits_[b].guards) branch.choices.emplace_back(a, b);
      return;
    case Op::Select:
      return branch.pending.push_back(either(both(a, node.operands[1]), both(opposite(a), b)));
    default:
      return;
  }
}

// The opposite of a Bool that guards, with the Not moved inwards.
NodeId Prover::negation(NodeId fact) {
  const Node node = program_[fact];
  const NodeId a = node.operands.front();
  const NodeId b = node.operands.back();
  // clang-format off
  switch (node.op) {
    case Op::Less: return at_most(b, a);
    case Op::LessEqual: return less(b, a);
    case Op::Equal: return either(less(a, b), less(b, a));
    case Op::And: return either(opposite(a), opposite(b));
    case Op::Or: return both(opposite(a), opposite(b));
    case Op::Select: return program_.apply(Op::Select, {a, opposite(node.operands[1]), opposite(b)});
    default: return program_.boolean(true);
  }
  // clang-format on
}

// low + gap <= high
void Prover::assume_ordered(Branch& branch, NodeId low, NodeId high, int64_t gap) {
  auto form = combine(1, affine(high), -1, affine(low));
  if (form) form = combine(1, *form, -gap, {{}, 1});
  if (!form) return;
  for (const auto& [unknown, coefficient] : form->coefficients) {
    --budget_;
    if (!branch.seen.insert(unknown).second) continue;
    if (program_[unknown].op == Op::Size) branch.nonnegative.push_back({{{unknown, 1}}, 0});
    branch.pending.push_back(known_about(unknown));
  }
  branch.nonnegative.push_back(std::move(*form));
}

NodeId Prover::known_about(NodeId id) {
  const Node node = program_[id];
  const NodeId zero = program_.integer(0);
  if (node.op == Op::Var) {
    return both(at_most(zero, id), less(id, *program_.variables[node.value].extent));
  }
  if (node.operands.empty()) return program_.boolean(true);
  const NodeId a = node.operands.front();
  const NodeId b = node.operands.back();
  switch (node.op) {
    case Op::Min:
      return both(both(at_most(id, a), at_most(id, b)), either(at_most(a, id), at_most(b, id)));
    case Op::Max:
      return both(both(at_most(a, id), at_most(b, id)), either(at_most(id, a), at_most(id, b)));
    case Op::Abs:
      return equal(id, program_.apply(Op::Max, {a, program_.apply(Op::Neg, {a})}));
    case Op::Select:
      return program_.apply(Op::Select, {a, equal(id, node.operands[1]), equal(id, b)});
    case Op::And:
      return both(either(less(a, zero), both(at_most(zero, id), at_most(id, a))),
                  either(less(b, zero), both(at_most(zero, id), at_most(id, b))));
    case Op::Xor:
    case Op::Or: {
      // A constant below 2^n leaves the bits above those alone.
      const auto mask = program_.constant(b);
      if (mask < 0 || mask >= kMaxSize) return program_.boolean(true);
      const NodeId block =
          program_.integer(static_cast<int64_t>(std::bit_ceil<uint64_t>(*mask + 1)));
      return equal(program_.apply(Op::Div, {id, block}), program_.apply(Op::Div, {a, block}));
    }
    case Op::Shr:
      if (const auto factor = shift_factor(program_.constant(b))) {
        return known_about_division(id, Op::Div, a, program_.integer(*factor));
      }
      return program_.boolean(true);
    case Op::Div:
    case Op::Mod:
      return known_about_division(id, node.op, a, b);
    default:
      return program_.boolean(true);
  }
}

NodeId Prover::known_about_division(NodeId id, Op op, NodeId a, NodeId b) {
  const NodeId zero = program_.integer(0);
  const NodeId quotient = op == Op::Div ? id : program_.apply(Op::Div, {a, b});
  const NodeId rest = program_.apply(Op::Sub, {a, program_.apply(Op::Mul, {quotient, b})});
  const NodeId remainder = op == Op::Mod ? id : rest;
  NodeId known = both(at_most(zero, remainder), less(remainder, b));
  if (program_.constant(b)) {
    known = both(known, equal(remainder, rest));
  } else {
    known = both(known, either(less(a, zero), both(at_most(zero, id), at_most(id, a))));
  }
  return either(at_most(b, zero), known);
}

// Equal to the node's value on the machine: arithmetic that might wrap is an unknown of its own.
const Affine& Prover::affine(NodeId id) {
  if (const auto found = forms_.find(id); found != forms_.end()) return found->second;
  const Node& node = program_[id];
  std::optional<Affine> form;
  if (node.op == Op::Const) form = Affine{{}, node.value};
  if (!node.operands.empty() && magnitude(id) < kExact) {
    const NodeId a = node.operands.front();
    const NodeId b = node.operands.back();
    const auto scale = [&](NodeId operand, std::optional<int64_t> factor) {
      if (factor) form = combine(*factor, affine(operand), 0, {});
    };
    if (node.op == Op::Add) form = combine(1, affine(a), 1, affine(b));
    if (node.op == Op::Sub) form = combine(1, affine(a), -1, affine(b));
    if (node.op == Op::Neg) scale(a, -1);
    if (node.op == Op::Shl) scale(a, shift_factor(program_.constant(b)));
    if (node.op == Op::Mul) scale(a, program_.constant(b));
    if (node.op == Op::Mul) scale(b, program_.constant(a));
  }
  if (!form) form = Affine{{{id, 1}}, 0};
  budget_ -= static_cast<int64_t>(form->coefficients.size());
  return forms_[id] = std::move(*form);
}

// No less than the absolute value of an Int.
double Prover::magnitude(NodeId id) {
  if (const auto found = magnitudes_.find(id); found != magnitudes_.end()) return found->second;
  const Node& node = program_[id];
  const auto of = [&](int operand) { return magnitude(node.operands[operand]); };
  const auto bound = [&]() -> double {
    // clang-format off
    switch (node.op) {
      case Op::Const: return std::abs(static_cast<double>(node.value));
      case Op::Size: return kMaxSize;
      case Op::Var: return magnitude(*program_.variables[node.value].extent);
      case Op::Add: case Op::Sub: return of(0) + of(1);
      case Op::Mul: return of(0) * of(1);
      case Op::Neg: case Op::Abs: case Op::Shr: return of(0);
      case Op::Div: return of(0) / (program_.constant(node.operands[1]) ? of(1) : 1) + 1;
      case Op::Mod: return of(1);
      case Op::Min: case Op::Max: return std::max(of(0), of(1));
      case Op::And: case Op::Or: case Op::Xor: return 2 * std::max(of(0), of(1));
      case Op::Select: return std::max(of(1), of(2));
      case Op::Shl: {
        const auto factor = shift_factor(program_.constant(node.operands[1]));
        return factor ? of(0) * static_cast<double>(*factor) : kAnyInt;
      }
      default: return kAnyInt;
    }
    // clang-format on
  };
  const double result = std::min(bound(), kAnyInt);
  return magnitudes_[id] = result;
}

}  // namespace isobit::language
