#include "language/fold.h"

#include <algorithm>

#include "support/error.h"

namespace isobit::language {
namespace {

int64_t negate(int64_t value) { return static_cast<int64_t>(-static_cast<uint64_t>(value)); }

int64_t floor_mod(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return negate(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

bool is_commutative(Op op) {
  return op == Op::Add || op == Op::Mul || op == Op::And || op == Op::Or || op == Op::Xor;
}

// `other` op `constant`.
std::optional<NodeId> fold_identity(Program& program, Op op, NodeId other, NodeId constant) {
  const auto value = program.constant(constant);
  if (!value) return std::nullopt;
  const int64_t all_ones = program[constant].type.kind == Type::Bool ? 1 : -1;
  if (*value == 0) {
    const bool absorbs = op == Op::Mul || op == Op::And || op == Op::Div || op == Op::Mod;
    const bool neutral = op == Op::Add || op == Op::Sub || op == Op::Or || op == Op::Xor ||
                         op == Op::Shl || op == Op::Shr;
    if (absorbs) return constant;
    if (neutral) return other;
  }
  if (*value == 1 && (op == Op::Mul || op == Op::Div)) return other;
  if (*value == 1 && op == Op::Mod) return program.integer(0);
  if (*value == all_ones && op == Op::And) return other;
  if (*value == all_ones && op == Op::Or) return constant;
  return std::nullopt;
}

std::optional<NodeId> fold_equal_operands(Program& program, Op op, NodeId operand) {
  if (op == Op::And || op == Op::Or || op == Op::Min || op == Op::Max) return operand;
  if (op == Op::Sub) return program.integer(0);
  if (op == Op::Less) return program.boolean(false);
  if (op == Op::LessEqual || op == Op::Equal) return program.boolean(true);
  return std::nullopt;
}

}  // namespace

int64_t apply_integer(Op op, int64_t a, int64_t b) {
  const auto bits_a = static_cast<uint64_t>(a);
  const auto bits_b = static_cast<uint64_t>(b);
  // clang-format off
  switch (op) {
    case Op::Add: return static_cast<int64_t>(bits_a + bits_b);
    case Op::Sub: return static_cast<int64_t>(bits_a - bits_b);
    case Op::Mul: return static_cast<int64_t>(bits_a * bits_b);
    case Op::Neg: return negate(a);
    case Op::Abs: return a < 0 ? negate(a) : a;
    case Op::Div: return floor_div(a, b);
    case Op::Mod: return floor_mod(a, b);
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Shl: return static_cast<int64_t>(bits_a << (bits_b % 64));
    case Op::Shr: return a >> (bits_b % 64);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Not: return a ^ 1;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    case Op::Equal: return a == b;
    default: ISOBIT_UNREACHABLE();
  }
  // clang-format on
}

std::optional<NodeId> fold(Program& program, const Node& node) {
  if (!is_arithmetic(node.op)) return std::nullopt;
  const NodeId a = node.operands.front();
  const NodeId b = node.operands.back();
  const auto value_a = program.constant(a);
  if (node.op == Op::Select) {
    if (value_a) return node.operands[*value_a != 0 ? 1 : 2];
    return node.operands[1] == b ? std::optional(b) : std::nullopt;
  }
  if (program[a].type.kind == Type::Float) return std::nullopt;

  if (const auto value_b = program.constant(b); value_a && value_b) {
    return program.add({Op::Const, node.type, apply_integer(node.op, *value_a, *value_b)});
  }
  if (node.operands.size() == 1) {
    const bool cancels = node.op != Op::Abs && program[a].op == node.op;
    return cancels ? std::optional(program[a].operands[0]) : std::nullopt;
  }
  if (a == b) return fold_equal_operands(program, node.op, a);
  if (value_a && is_commutative(node.op)) return fold_identity(program, node.op, b, a);
  return fold_identity(program, node.op, a, b);
}

}  // namespace isobit::language
