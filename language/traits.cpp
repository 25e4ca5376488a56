#include "language/traits.h"

#include <algorithm>

#include "language/limits.h"

namespace isobit::language {

bool Traits::is_extent() const { return of_sizes && terms <= kMaxExtentTerms; }

Traits TraitTable::operator[](NodeId id) {
  while (traits_.size() <= id) {
    traits_.push_back(derive(program_[static_cast<NodeId>(traits_.size())]));
  }
  return traits_[id];
}

Traits TraitTable::derive(const Node& node) const {
  Traits traits;
  traits.reads = node.op == Op::Load || node.op == Op::Let;
  traits.data = traits.reads || is_reduction(node.op) || node.op == Op::Carried;
  const bool integral = node.type.kind == Type::Int || node.type.kind == Type::Bool;
  traits.of_sizes = integral && !traits.data && node.op != Op::Var;
  for (const NodeId id : node.operands) {
    const Traits& operand = traits_[id];
    traits.reads |= operand.reads;
    traits.data |= operand.data;
    traits.guards |= operand.guards && node.type.kind == Type::Bool;
    traits.of_sizes &= operand.of_sizes;
    traits.chain = std::max(traits.chain, operand.chain + 1);
    traits.terms = std::min(traits.terms + operand.terms, kMaxExtentTerms + 1);
  }
  if (node.op == Op::Let) traits.chain += traits_[program_.lets[node.value].body].chain;
  if (node.op == Op::Less || node.op == Op::LessEqual || node.op == Op::Equal) {
    traits.guards = !traits.data && program_[node.operands[0]].type.kind == Type::Int;
  }
  traits.floats = traits.of_sizes ||
                  (node.op == Op::Widen && size_of(program_[node.operands[0]].type.dtype) <= 2) ||
                  (node.op == Op::Select && traits_[node.operands[1]].floats &&
                   traits_[node.operands[2]].floats);
  return traits;
}

bool is_plainly_nonnegative(const Program& program, NodeId extent) {
  const Node& node = program[extent];
  const auto nonnegative = [&](NodeId id) { return is_plainly_nonnegative(program, id); };
  switch (node.op) {
    case Op::Const:
      return node.value >= 0;
    case Op::Size:
      return true;
    case Op::Max:
      return std::ranges::any_of(node.operands, nonnegative);
    case Op::Add:
    case Op::Mul:
    case Op::Div:
    case Op::Mod:
    case Op::Min:
      return std::ranges::all_of(node.operands, nonnegative);
    default:
      return false;
  }
}

NodeId at_least_zero(Program& program, NodeId extent) {
  if (is_plainly_nonnegative(program, extent)) return extent;
  return program.apply(Op::Max, {extent, program.integer(0)});
}

}  // namespace isobit::language
