#include "codegen/dot/printer.h"

#include <algorithm>
#include <bit>

#include "codegen/nan_flow.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::codegen::dot {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::Type;

std::string constant(const Node& node) {
  const auto bits = static_cast<uint64_t>(node.value);
  if (node.type.kind == Type::Bool) return bits ? "true" : "false";
  if (type_name(node.type) == "float") return fmt::format("float_of({:#x}u)", bits & 0xffffffff);
  if (node.value == INT64_MIN) return fmt::format("{}({:#x}ull)", type_name(node.type), bits);
  return fmt::format("{}({})", type_name(node.type), node.value);
}

std::string widened(DType dtype, std::string_view element) {
  if (dtype == DType::F32) return std::string(element);
  if (class_of(dtype) != DTypeClass::Float) return fmt::format("i64({})", element);
  return fmt::format("widen_{}({})", name_of(dtype), element);
}

// The format of an operation whose text doesn't depend on an element's dtype.
std::string_view pattern(Op op, bool on_ints) {
  switch (op) {
      // clang-format off
    case Op::Add: return on_ints ? "i64(u64({}) + u64({}))" : "{} + {}";
    case Op::Sub: return on_ints ? "i64(u64({}) - u64({}))" : "{} - {}";
    case Op::Mul: return on_ints ? "i64(u64({}) * u64({}))" : "{} * {}";
    case Op::Div: return on_ints ? "floor_divide({}, {})" : "{} / {}";
    case Op::Mod: return "floor_remainder({}, {})";
    case Op::Neg: return "negate({})";
    case Op::Abs: return "magnitude({})";
    case Op::Min: return "minimum({}, {})";
    case Op::Max: return "maximum({}, {})";
    case Op::Fma: return "fused_multiply_add({}, {}, {})";
    case Op::Sqrt: return "square_root({})";
    case Op::Shl: return "i64(u64({}) << ({} & 63))";
    case Op::Shr: return "{} >> ({} & 63)";
    case Op::And: return "{} & {}";
    case Op::Or: return "{} | {}";
    case Op::Xor: return "{} ^ {}";
    case Op::Not: return "!{}";
    case Op::Less: return "{} < {}";
    case Op::LessEqual: return "{} <= {}";
    case Op::Equal: return "{} == {}";
    case Op::Select: return "{} ? {} : {}";
    case Op::ToFloat: return "float({})";
    case Op::ToInt: return "saturate_to_int({})";
    case Op::Bits: return "canonical_bits({})";
    case Op::FromBits: return "float_of(u32({}))";
    default: ISOBIT_UNREACHABLE();
      // clang-format on
  }
}

// The order of additions that docs/numerics.md fixes for `sum`.
std::string sum_tree(std::vector<std::string> terms) {
  terms.resize(std::bit_ceil(std::max<size_t>(terms.size(), 8)), "0.0f");
  for (int level = 0; terms.size() > 1; ++level) {
    const size_t half = terms.size() / 2;
    for (size_t i = 0; i < half; ++i) {
      terms[i] = level < 3 ? fmt::format("({} + {})", terms[2 * i], terms[2 * i + 1])
                           : fmt::format("({} + {})", terms[i], terms[i + half]);
    }
    terms.resize(half);
  }
  return terms[0] + " + 0.0f";
}

int bytes_of(Type type) {
  if (type.kind == Type::Element) return size_of(type.dtype);
  if (type.kind == Type::Bool) return 1;
  return type.kind == Type::Int ? 8 : 4;
}

}  // namespace

std::string_view type_name(DType dtype) {
  if (dtype == DType::F32) return "float";
  if (class_of(dtype) == DTypeClass::Signed) return name_of(dtype);
  constexpr std::string_view kBits[] = {"u8", "u16", "u32", "u64"};
  return kBits[std::countr_zero(static_cast<unsigned>(size_of(dtype)))];
}

std::string_view type_name(Type type) {
  if (type.kind == Type::Element) return type_name(type.dtype);
  if (type.kind == Type::Bool) return "bool";
  return type.kind == Type::Int ? "i64" : "float";
}

std::string_view format_name(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::F16: return "Format::F16";
    case DType::BF16: return "Format::BF16";
    case DType::E4M3: return "Format::E4M3";
    case DType::E4M3Fnuz: return "Format::E4M3Fnuz";
    default: ISOBIT_UNREACHABLE();
      // clang-format on
  }
}

int struct_alignment(const language::Program& program, std::span<const NodeId> values) {
  int alignment = 4;
  for (const NodeId value : values) alignment = std::max(alignment, bytes_of(program[value].type));
  return alignment;
}

int struct_bytes(const language::Program& program, std::span<const NodeId> values, int bytes) {
  for (const NodeId value : values) {
    const int size = bytes_of(program[value].type);
    bytes = static_cast<int>(round_up(bytes, size)) + size;
  }
  return static_cast<int>(round_up(std::max(bytes, 1), struct_alignment(program, values)));
}

std::string narrowed(DType dtype, std::string_view value) {
  if (dtype == DType::F32 || class_of(dtype) != DTypeClass::Float) {
    return fmt::format("{}({})", type_name(dtype), value);
  }
  return fmt::format("narrow_{}({})", name_of(dtype), value);
}

std::string ArgumentList::pointer(language::TensorId tensor, DType dtype) {
  return add({{Argument::Pointer, tensor},
              fmt::format("{}*", type_name(dtype)),
              fmt::format("tensor{}", tensor)});
}

std::string ArgumentList::size(int dyn) {
  return add({{Argument::Size, dyn}, "i64", fmt::format("size{}", dyn)});
}

std::string ArgumentList::tensor_map(int index) {
  return add({{Argument::TensorMap, index}, "const TensorMap*", fmt::format("map{}", index)});
}

std::string ArgumentList::stride(language::TensorId tensor, int axis) {
  const language::Program& program = problem_.plan.program;
  const auto& shape = program.tensors[tensor].shape;
  if (axis + 1 == std::ssize(shape) && problem_.layouts[tensor].unit_stride) return "i64(1)";
  if (program.tensors[tensor].role == Role::Temporary) {
    int64_t product = 1;
    for (int inner = axis + 1; inner < std::ssize(shape); ++inner) {
      product *= program.constant(shape[inner]).value_or(0);
    }
    if (product > 0) return fmt::format("i64({})", product);
  }
  return add({{Argument::Stride, tensor, axis}, "i64", fmt::format("stride{}_{}", tensor, axis)});
}

std::string ArgumentList::add(const Field& field) {
  if (std::ranges::count(fields_, field.argument, &Field::argument) == 0) fields_.push_back(field);
  return field.name;
}

void Body::define(NodeId node, std::string expression) { values_[node] = std::move(expression); }

void Body::define_variable(language::VarId variable, std::string expression) {
  variables_[variable] = std::move(expression);
}

void Body::redirect(NodeId load, std::string array, int axis, std::string step) {
  redirections_[load] = {std::move(array), axis, std::move(step)};
}

void Body::serve_only(std::span<const NodeId> roots) {
  raw_bits_ = bits_that_hide_nans(program_, roots);
}

void Body::line(std::string_view statement) { text_ += fmt::format("    {}\n", statement); }

std::string Body::value(NodeId id) {
  if (const auto known = values_.find(id); known != values_.end()) return known->second;
  const Node& node = program_[id];
  if (node.op == Op::Const) return constant(node);
  if (node.op == Op::Size) return arguments_.size(static_cast<int>(node.value));
  if (node.op == Op::Decoded) return value(node.operands[0]);
  // Decoding rounds nothing, so a decoded float needn't go through its dtype.
  if (node.op == Op::Widen && node.type.kind == Type::Float &&
      !values_.contains(node.operands[0])) {
    const Node& element = program_[node.operands[0]];
    if (element.op == Op::Decoded) return value(program_[element.operands[0]].operands[0]);
  }
  if (node.op == Op::Var || node.op == Op::Carried)
    return variables_.at(static_cast<language::VarId>(node.value));
  const std::string text = expression(id);
  return values_[id] = local(type_name(node.type), text);
}

std::string Body::local(std::string_view type, std::string_view text) {
  std::string name = fmt::format("v{}", locals_++);
  line(fmt::format("const {} {} = {};", type, name, text));
  return name;
}

std::string Body::expression(NodeId id) {
  const Node& node = program_[id];
  if (const auto found = redirections_.find(id); found != redirections_.end()) {
    const auto& [array, axis, step] = found->second;
    return fmt::format("{}[{} * {}]", array, value(node.operands[axis]), step);
  }
  if (node.op == Op::Sum || node.op == Op::Fold) return reduction(node);
  if (node.op == Op::Load) return load(node);
  std::array<std::string, 3> operands;
  for (size_t i = 0; i < node.operands.size(); ++i) operands.at(i) = value(node.operands[i]);
  const Type from = program_[node.operands[0]].type;
  if (node.op == Op::Widen) return widened(from.dtype, operands[0]);
  if (raw_bits_.contains(id)) return fmt::format("bits_of({})", operands[0]);
  if (node.op == Op::Exp2) return fmt::format("narrow_bf16(exp2_on_grid({}))", operands[0]);
  if (node.op == Op::Narrow) return narrowed(node.type.dtype, operands[0]);
  if ((node.op == Op::Div || node.op == Op::Mod) && from.kind == Type::Int) {
    // Both round down, as a shift and a mask do.
    const int64_t divisor = program_.constant(node.operands[1]).value_or(0);
    if (divisor > 0 && std::has_single_bit<uint64_t>(divisor)) {
      return node.op == Op::Div
                 ? fmt::format("{} >> {}", operands[0], std::countr_zero<uint64_t>(divisor))
                 : fmt::format("{} & {}", operands[0], divisor - 1);
    }
  }
  return fmt::format(fmt::runtime(pattern(node.op, from.kind == Type::Int)), operands[0],
                     operands[1], operands[2]);
}

std::string Body::reduction(const Node& node) {
  const auto variable = static_cast<language::VarId>(node.value);
  std::vector<std::string> terms(*program_.constant(*program_.variables[variable].extent));
  std::string total = "0.0f";
  for (size_t i = 0; i < terms.size(); ++i) {
    define_variable(variable, fmt::format("i64({})", i));
    const std::string condition = value(node.operands[0]);
    const std::string term = value(node.operands[1]);
    terms[i] = fmt::format("({} ? {} : 0.0f)", condition, term);
    if (node.operands.size() == 3) {
      total = local("float", fmt::format("{0} ? fused_multiply_add({1}, {2}, {3}) : {3}", condition,
                                         term, value(node.operands[2]), total));
    } else {
      total += " + " + terms[i];
    }
    std::erase_if(values_,
                  [&](const auto& known) { return program_.depends_on(known.first, variable); });
  }
  return node.op == Op::Sum ? sum_tree(std::move(terms)) : total;
}

std::string Body::load(const Node& node) {
  const auto [pointer, test] = address(static_cast<language::TensorId>(node.value), node.operands);
  if (test.empty()) return fmt::format("*({})", pointer);
  return fmt::format("{} ? *({}) : 0", test, pointer);
}

Body::Address Body::address(language::TensorId tensor, const std::vector<NodeId>& indices,
                            const std::map<int, std::string>& given) {
  const language::Tensor& declared = program_.tensors[tensor];
  Address result{arguments_.pointer(tensor, declared.dtype)};
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    const bool is_given = given.contains(axis);
    const std::string index = is_given ? given.at(axis) : value(indices[axis]);
    result.pointer += fmt::format(" + {} * {}", index, arguments_.stride(tensor, axis));
    if (is_given || is_in_range(indices[axis], declared.shape[axis])) continue;
    if (!result.test.empty()) result.test += " && ";
    result.test += fmt::format("within({}, {})", index, value(declared.shape[axis]));
  }
  return result;
}

bool Body::is_in_range(NodeId index, NodeId extent) const {
  const Node& node = program_[index];
  if (node.op == Op::Var)
    return trusts_variables_ && program_.variables[node.value].extent == extent;
  const int64_t position = program_.constant(index).value_or(-1);
  return position >= 0 && position < program_.constant(extent).value_or(0);
}

std::string Body::method(std::string_view declaration, std::string_view result) const {
  return fmt::format("  DEVICE {} const {{\n{}    return {};\n  }}\n", declaration, text_, result);
}

}  // namespace isobit::codegen::dot
