#include "codegen/plan/index_form.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "language/fold.h"
#include "language/limits.h"

namespace isobit::codegen::plan {
namespace {

using language::apply_integer;
using language::Node;
using language::NodeId;
using language::Op;
using language::Program;

constexpr int kLongestSum = 256;

// The operand that a node multiplies by a constant, and that constant.
std::optional<std::pair<NodeId, int64_t>> as_multiple(const Program& program, const Node& node) {
  if (node.op == Op::Neg) return {{node.operands[0], -1}};
  if (node.op != Op::Mul && node.op != Op::Shl) return std::nullopt;
  if (const auto right = program.constant(node.operands[1])) {
    return {{node.operands[0], apply_integer(node.op, 1, *right)}};
  }
  const auto left = program.constant(node.operands[0]);
  if (left && node.op == Op::Mul) return {{node.operands[1], *left}};
  return std::nullopt;
}

// The greatest divisor of `limit` that is known to divide the extent.
int64_t common_factor(const Program& program, NodeId extent, int64_t limit) {
  const IndexForm form = form_of(program, extent);
  int64_t common = std::gcd(form.constant % limit, limit);
  for (const auto& [atom, coefficient] : form.terms) {
    int64_t factor = std::gcd(coefficient % limit, limit);
    if (program[atom].op == Op::Mul) {
      for (const NodeId side : program[atom].operands) {
        factor *= common_factor(program, side, limit / factor);
      }
    }
    common = std::gcd(common, factor);
  }
  return common;
}

// Of an operation whose extremes are at the ends of its operands, unless it may wrap.
template <typename Operation>
Interval from_corners(Interval a, Interval b, const Operation& operation) {
  const auto [least, most] =
      std::minmax({operation(__int128_t{a.least}, b.least), operation(__int128_t{a.least}, b.most),
                   operation(__int128_t{a.most}, b.least), operation(__int128_t{a.most}, b.most)});
  if (least < INT64_MIN || most > INT64_MAX) return {};
  return {static_cast<int64_t>(least), static_cast<int64_t>(most)};
}

Interval values_of(DType dtype) {
  if (size_of(dtype) == sizeof(int64_t)) return {};
  const int64_t count = int64_t{1} << 8 * size_of(dtype);
  if (class_of(dtype) == DTypeClass::Signed) return {-count / 2, count / 2 - 1};
  return {0, count - 1};
}

}  // namespace

IndexForm form_of(const Program& program, NodeId id) {
  IndexForm form;
  // Operands have lower ids, so each node has its whole weight by its turn. Unsigned ones wrap.
  std::map<NodeId, uint64_t, std::greater<>> weights{{id, 1}};
  for (const auto& [part, weight] : weights) {
    if (weights.size() > kLongestSum) return {0, {{id, 1}}};
    const Node& node = program[part];
    if (node.op == Op::Const) {
      form.constant = static_cast<int64_t>(form.constant + weight * node.value);
    } else if (node.op == Op::Add || node.op == Op::Sub) {
      weights[node.operands[0]] += weight;
      weights[node.operands[1]] += node.op == Op::Add ? weight : -weight;
    } else if (const auto multiple = as_multiple(program, node)) {
      weights[multiple->first] += weight * multiple->second;
    } else if (weight != 0) {
      form.terms[part] = static_cast<int64_t>(weight);
    }
  }
  return form;
}

std::optional<int64_t> coefficient_of(const Program& program, NodeId id, language::VarId variable) {
  int64_t step = 0;
  for (const auto& [atom, coefficient] : form_of(program, id).terms) {
    if (!program.depends_on(atom, variable)) continue;
    if (program[atom].op != Op::Var) return std::nullopt;
    step = coefficient;
  }
  return step;
}

std::optional<Progression> as_progression(const Program& program, NodeId id,
                                          language::VarId variable) {
  const IndexForm form = form_of(program, id);
  Progression progression{form.constant};
  for (const auto& [atom, coefficient] : form.terms) {
    if (!program.is_variable(atom, variable)) return std::nullopt;
    progression.step = coefficient;
  }
  return progression;
}

std::optional<int64_t> difference(const Program& program, NodeId a, NodeId b) {
  const IndexForm left = form_of(program, a);
  const IndexForm right = form_of(program, b);
  if (left.terms != right.terms) return std::nullopt;
  return apply_integer(Op::Sub, left.constant, right.constant);
}

std::optional<Division> as_quotient(const Program& program, NodeId id) {
  const Node& node = program[id];
  if (node.op != Op::Div && node.op != Op::Shr) return std::nullopt;
  const auto right = program.constant(node.operands[1]);
  if (!right) return std::nullopt;
  const int64_t divisor = node.op == Op::Div ? *right : apply_integer(Op::Shl, 1, *right);
  if (divisor <= 0) return std::nullopt;
  return Division{node.operands[0], divisor};
}

std::optional<Division> as_remainder(const Program& program, NodeId id) {
  const Node& node = program[id];
  if (node.op == Op::Mod) {
    const int64_t divisor = program.constant(node.operands[1]).value_or(0);
    if (divisor > 0) return Division{node.operands[0], divisor};
  }
  if (node.op != Op::And || node.type.kind != language::Type::Int) return std::nullopt;
  for (const int side : {0, 1}) {
    const int64_t mask = program.constant(node.operands[side]).value_or(-1);
    if (mask >= 0 && mask < INT64_MAX && std::has_single_bit<uint64_t>(mask + 1)) {
      return Division{node.operands[1 - side], mask + 1};
    }
  }
  return std::nullopt;
}

bool is_multiple(const Program& program, NodeId extent, int64_t divisor) {
  return common_factor(program, extent, divisor) == divisor;
}

Interval Intervals::operator[](NodeId id) {
  if (const auto found = known_.find(id); found != known_.end()) return found->second;
  const Interval interval = derive(id);
  return known_[id] = interval;
}

Interval Intervals::derive(NodeId id) {
  const Node& node = program_[id];
  const auto of = [&](int operand) { return (*this)[node.operands[operand]]; };
  if (const auto remainder = as_remainder(program_, id)) return {0, remainder->divisor - 1};
  if (const auto quotient = as_quotient(program_, id)) {
    return {apply_integer(Op::Div, of(0).least, quotient->divisor),
            apply_integer(Op::Div, of(0).most, quotient->divisor)};
  }
  if (const auto multiple = as_multiple(program_, node)) {
    const auto [operand, factor] = *multiple;
    return from_corners((*this)[operand], {factor, factor}, std::multiplies());
  }
  switch (node.op) {
    case Op::Const:
      return {node.value, node.value};
    case Op::Size:
      return {0, language::kMaxSize};
    case Op::Var: {
      const std::optional<NodeId> extent = program_.variables[node.value].extent;
      return extent ? Interval{0, std::max<int64_t>((*this)[*extent].most, 1) - 1} : Interval{};
    }
    case Op::Let:
      return (*this)[program_.lets[node.value].body];
    case Op::Widen:
      return values_of(program_[node.operands[0]].type.dtype);
    case Op::Add:
      return from_corners(of(0), of(1), std::plus());
    case Op::Sub:
      return from_corners(of(0), of(1), std::minus());
    case Op::Mul:
      return from_corners(of(0), of(1), std::multiplies());
    case Op::Min:
    case Op::Max:
      return {apply_integer(node.op, of(0).least, of(1).least),
              apply_integer(node.op, of(0).most, of(1).most)};
    case Op::Or:
    case Op::Xor: {
      if (of(0).least < 0 || of(1).least < 0) return {};
      const int bits = std::bit_width<uint64_t>(of(0).most | of(1).most);
      return {0, static_cast<int64_t>((uint64_t{1} << bits) - 1)};
    }
    case Op::Select:
      return {std::min(of(1).least, of(2).least), std::max(of(1).most, of(2).most)};
    default:
      return {};
  }
}

}  // namespace isobit::codegen::plan
