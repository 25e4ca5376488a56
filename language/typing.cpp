#include "language/typing.h"

#include <algorithm>
#include <limits>

#include "support/error.h"

namespace isobit::language {
namespace {

struct Operator {
  std::string_view symbol;
  Op op;
  bool swapped = false;
};

constexpr Operator kOperators[] = {{"+", Op::Add},        {"-", Op::Sub},
                                   {"*", Op::Mul},        {"/", Op::Div},
                                   {"%", Op::Mod},        {"<<", Op::Shl},
                                   {">>", Op::Shr},       {"&", Op::And},
                                   {"|", Op::Or},         {"^", Op::Xor},
                                   {"<", Op::Less},       {"<=", Op::LessEqual},
                                   {">", Op::Less, true}, {">=", Op::LessEqual, true},
                                   {"==", Op::Equal}};

constexpr int64_t kFloatSign = int64_t{1} << 31;

// The Ints that an integer dtype holds.
std::pair<int64_t, int64_t> range_of(DType dtype) {
  const bool is_signed = class_of(dtype) == DTypeClass::Signed;
  const int bits = std::min(8 * size_of(dtype) - (is_signed ? 1 : 0), 63);
  const int64_t highest = std::numeric_limits<int64_t>::max() >> (63 - bits);
  return {is_signed ? -highest - 1 : 0, highest};
}

}  // namespace

void Typing::refuse(Span span, std::string_view problem, std::string_view remedy) const {
  fail_at(*program_.source, span, problem, remedy);
}

std::string Typing::describe(NodeId id) const {
  const Type type = type_of(id);
  if (type.kind == Type::Element) return std::string(name_of(type.dtype));
  if (type.kind == Type::Bool) return "a condition";
  return type.kind == Type::Int ? "an integer" : "f32";
}

NodeId Typing::number(Value value) {
  const Node& node = program_[value.node];
  if (node.type.kind == Type::Bool) {
    refuse(value.span, "this is a condition, but a number is needed", "write if c then 1 else 0");
  }
  if (node.type.kind != Type::Element) return value.node;
  const DType dtype = node.type.dtype;
  if (class_of(dtype) == DTypeClass::Opaque) {
    refuse(value.span, fmt::format("{} values can only be copied or zeroed", name_of(dtype)),
           "to compute, use f32, f16, bf16, e4m3, e4m3fnuz or an integer dtype");
  }
  const bool lost_nothing = node.op == Op::Narrow && (dtype == DType::F32 || dtype == DType::I64);
  return lost_nothing ? node.operands[0] : program_.apply(Op::Widen, {value.node}, value.span);
}

NodeId Typing::real(Value value) {
  const NodeId id = number(value);
  if (type_of(id).kind == Type::Float) return id;
  if (value.is_fraction) {
    refuse(value.span, "this quotient of integers rounds down, and then meets a float",
           "for the fraction write a float, as in 1.0 / N; to round down, wrap it in f32(...)");
  }
  if (!traits_[id].floats) {
    refuse(value.span, "this integer meets a float, and may not fit one exactly",
           "convert it with f32(...)");
  }
  return program_.apply(Op::ToFloat, {id}, value.span);
}

NodeId Typing::integer(Value value) {
  const NodeId id = number(value);
  if (type_of(id).kind == Type::Int) return id;
  refuse(value.span, fmt::format("this is {}, but an integer is needed", describe(value.node)),
         "convert it with i64(...), or take its bits(...)");
}

NodeId Typing::condition(Value value) {
  if (type_of(value.node).kind == Type::Bool) return value.node;
  refuse(value.span, fmt::format("this is {}, but a condition is needed", describe(value.node)),
         type_of(value.node) == Type{Type::Element, DType::Bool}
             ? "pass the mask as u8, and write mask[i] != 0"
             : "compare it, as in x != 0");
}

NodeId Typing::float_constant(int64_t bits) {
  return program_.add({Op::Const, {Type::Float}, bits});
}

std::vector<NodeId> Typing::numbers(const std::vector<Value>& operands) {
  const bool any_float = std::ranges::any_of(
      operands, [&](Value value) { return type_of(number(value)).kind == Type::Float; });
  std::vector<NodeId> result(operands.size());
  std::ranges::transform(operands, result.begin(),
                         [&](Value value) { return any_float ? real(value) : number(value); });
  return result;
}

NodeId Typing::apply(Op op, const std::vector<Value>& operands, Span span) {
  const auto all = [&](NodeId (Typing::*convert)(Value)) {
    std::vector<NodeId> nodes(operands.size());
    std::ranges::transform(operands, nodes.begin(), [&](Value v) { return (this->*convert)(v); });
    return program_.apply(op, std::move(nodes), span);
  };
  const bool on_conditions = std::ranges::all_of(
      operands, [&](Value value) { return type_of(value.node).kind == Type::Bool; });
  switch (op) {
    case Op::Fma:
    case Op::Sqrt:
    case Op::Exp2:
    case Op::Bits:
      return all(&Typing::real);
    case Op::Mod:
    case Op::Shl:
    case Op::Shr:
    case Op::FromBits:
      return all(&Typing::integer);
    case Op::And:
    case Op::Or:
    case Op::Xor:
      return all(on_conditions ? &Typing::condition : &Typing::integer);
    default:
      return program_.apply(op, numbers(operands), span);
  }
}

NodeId Typing::unary(std::string_view symbol, Value operand, Span span) {
  if (symbol == "not") return program_.apply(Op::Not, {condition(operand)}, span);
  if (symbol == "~") return program_.apply(Op::Xor, {integer(operand), program_.integer(-1)}, span);
  const Node& node = program_[operand.node];
  if (node.op == Op::Const && node.type.kind == Type::Float) {
    return float_constant(node.value ^ kFloatSign);
  }
  return apply(Op::Neg, {operand}, span);
}

NodeId Typing::logical(bool conjunction, NodeId left, NodeId right, Span span) {
  // And and Or evaluate both sides, which is safe only if the left can't be guarding the right.
  if (!traits_[right].reads)
    return program_.apply(conjunction ? Op::And : Op::Or, {left, right}, span);
  const NodeId decided = program_.boolean(!conjunction);
  return program_.apply(Op::Select,
                        {left, conjunction ? right : decided, conjunction ? decided : right}, span);
}

NodeId Typing::binary(std::string_view symbol, Value left, Value right, Span span) {
  if (symbol == "and" || symbol == "or") {
    const NodeId first = condition(left);
    return logical(symbol == "and", first, condition(right), span);
  }
  if (symbol == "!=") return program_.apply(Op::Not, {binary("==", left, right, span)}, span);
  const Operator& found = *std::ranges::find(kOperators, symbol, &Operator::symbol);
  if (found.swapped) std::swap(left, right);
  return apply(found.op, {left, right}, span);
}

NodeId Typing::select(Value test, Value then, Value otherwise, Span span) {
  std::vector<NodeId> operands{then.node, otherwise.node};
  if (type_of(then.node) != type_of(otherwise.node)) operands = numbers({then, otherwise});
  operands.insert(operands.begin(), condition(test));
  return program_.apply(Op::Select, std::move(operands), span);
}

NodeId Typing::narrow(DType dtype, NodeId number, Span span) {
  return program_.add(
      {.op = Op::Narrow, .type = {Type::Element, dtype}, .operands = {number}, .span = span});
}

NodeId Typing::zero(DType dtype) { return program_.add({Op::Const, {Type::Element, dtype}, 0}); }

bool Typing::is_zero(NodeId id) const {
  return program_[id].op == Op::Const && program_[id].value == 0;
}

NodeId Typing::cast(DType dtype, Value value) {
  if (type_of(value.node) == Type{Type::Element, dtype}) return value.node;
  if (is_zero(value.node)) return zero(dtype);
  if (class_of(dtype) == DTypeClass::Opaque) {
    refuse(value.span,
           fmt::format("{} can't be converted to {}", describe(value.node), name_of(dtype)),
           fmt::format("{} values can only be copied or zeroed", name_of(dtype)));
  }
  NodeId id =
      type_of(value.node).kind == Type::Bool
          ? program_.apply(Op::Select, {value.node, program_.integer(1), program_.integer(0)})
          : number(value);
  const bool from_float = type_of(id).kind == Type::Float;
  const bool to_float = class_of(dtype) == DTypeClass::Float;
  if (to_float && !from_float) id = program_.apply(Op::ToFloat, {id}, value.span);
  if (from_float && !to_float) {
    const auto [lowest, highest] = range_of(dtype);
    id = program_.apply(Op::ToInt, {id}, value.span);
    if (dtype != DType::I64) {
      id = program_.apply(Op::Max, {id, program_.integer(lowest)}, value.span);
      id = program_.apply(Op::Min, {id, program_.integer(highest)}, value.span);
    }
  }
  return narrow(dtype, id, value.span);
}

bool Typing::fits(NodeId integer, DType dtype) {
  const Node& node = program_[integer];
  std::pair<int64_t, int64_t> range = range_of(DType::I64);
  if (node.op == Op::Const) range = {node.value, node.value};
  if (node.op == Op::Widen && type_of(node.operands[0]).dtype != DType::U64) {
    range = range_of(type_of(node.operands[0]).dtype);
  }
  if (node.op == Op::Var) {
    const auto extent = program_.constant(*program_.variables[node.value].extent);
    range = {0, extent ? *extent - 1 : range.second};
  }
  const auto [lowest, highest] = range_of(dtype);
  return lowest <= range.first && range.second <= highest;
}

NodeId Typing::stored(const Tensor& tensor, std::string_view cast_name, Value value) {
  if (value.is_fraction && class_of(tensor.dtype) == DTypeClass::Float) real(value);
  const Type type = type_of(value.node);
  const auto is_opaque = [](DType dtype) { return class_of(dtype) == DTypeClass::Opaque; };
  bool exact = type == Type{Type::Element, tensor.dtype} || is_zero(value.node);
  if (!exact && type.kind != Type::Bool && !is_opaque(tensor.dtype)) {
    const NodeId id = number(value);
    const bool is_float = type_of(id).kind == Type::Float;
    exact = class_of(tensor.dtype) == DTypeClass::Float
                ? tensor.dtype == DType::F32 && (is_float || traits_[id].floats)
                : !is_float && (tensor.is_index || fits(id, tensor.dtype));
  }
  if (exact) return cast(tensor.dtype, value);
  refuse(value.span,
         fmt::format("`{}` holds {}, but this is {}", tensor.name, name_of(tensor.dtype),
                     describe(value.node)),
         fmt::format("each rounding is written out: wrap the value in {}(...)", cast_name));
}

std::vector<NodeId> Typing::dot_operands(Value a, Value b, NodeId test) {
  const auto element = [&](Value value) {
    const NodeId widened = real(value);
    const Type type = type_of(value.node);
    const bool is_float = type.kind == Type::Element && class_of(type.dtype) == DTypeClass::Float;
    const NodeId id = is_float ? value.node : narrow(DType::F32, widened, value.span);
    return program_.apply(Op::Select, {test, id, zero(type_of(id).dtype)}, value.span);
  };
  std::vector<NodeId> operands{element(a), element(b)};
  if (type_of(operands[0]) != type_of(operands[1])) {
    refuse(type_of(operands[0]).dtype == DType::F32 ? a.span : b.span,
           fmt::format("`dot` multiplies values of one dtype, but these are {} and {}",
                       describe(operands[0]), describe(operands[1])),
           "cast this operand to the other's dtype, or write sum(k: a * b)");
  }
  return operands;
}

}  // namespace isobit::language
