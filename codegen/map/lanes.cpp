#include "codegen/map/lanes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "support/error.h"

namespace isobit::codegen::map {
namespace {

using language::Op;

constexpr Type kF16{Type::Float, 16};

// Steps are kept this small, so that arithmetic on them can't overflow.
bool is_small(int64_t value) { return -Lanes::kMaxModulus < value && value < Lanes::kMaxModulus; }

Lanes ramp(Value first, int64_t step, int64_t modulus, int64_t residue) {
  modulus = std::gcd(modulus, Lanes::kMaxModulus);
  return {first, step, modulus, residue & (modulus - 1)};
}

}  // namespace

Type type_of(language::Type type) {
  switch (type.kind) {
    case language::Type::Int:
      return kI64;
    case language::Type::Float:
      return kF32;
    case language::Type::Bool:
      return kBool;
    case language::Type::Element:
      return int_type(size_of(type.dtype) * 8);
  }
  ISOBIT_UNREACHABLE();
}

Lanes LaneMath::integer(int64_t value) const {
  Lanes lanes = ramp(b_.index(value), 0, Lanes::kMaxModulus, value);
  lanes.constant = value;
  return lanes;
}

Lanes LaneMath::constant(const language::Node& node) const {
  if (node.type.kind == language::Type::Int) return integer(node.value);
  return {b_.constant(type_of(node.type), node.value)};
}

Value LaneMath::expand(const Lanes& lanes) const {
  const Value vector = b_.splat(lanes.value, width_);
  return lanes.step == 0 ? vector : b_.arith("addi", vector, b_.ramp(width_, lanes.step));
}

Value LaneMath::lane(const Lanes& lanes, Value which) const {
  if (lanes.monotone) return lanes.monotone(which);
  if (lanes.step != 0) return b_.arith("addi", lanes.value, b_.arith("muli", which, lanes.step));
  if (lanes.value.type.bits > 1) return b_.extract(lanes.value, which);
  // As bytes, which unlike bits can be indexed by a variable cheaply.
  return b_.resize(b_.extract(b_.resize(lanes.value, 8), which), 1);
}

Mask LaneMath::narrow(Mask mask, const Lanes& condition) const {
  if (!condition.is_vector()) {
    mask.uniform = b_.both(mask.uniform, condition.value);
    return mask;
  }
  mask.conditions.push_back(condition);
  if (!condition.monotone) {
    mask.whole = b_.both(mask.whole, b_.intrinsic("vector.reduce.and", {condition.value}, kBool));
    return mask;
  }
  const Value first = lane(condition, b_.index(0));
  const Value last = lane(condition, b_.index(width_ - 1));
  mask.uniform = b_.both(mask.uniform, b_.arith("ori", first, last));
  mask.whole = b_.both(mask.whole, b_.both(first, last));
  return mask;
}

Value LaneMath::holds_in(const Mask& mask, Value which) const {
  Value all;
  for (const Lanes& condition : mask.conditions) all = b_.both(all, lane(condition, which));
  return all;
}

Value LaneMath::holds_in_any(const Mask& mask) const {
  Value all;
  for (const Lanes& condition : mask.conditions) all = b_.both(all, condition.value);
  return all ? b_.intrinsic("vector.reduce.or", {all}, kBool) : all;
}

Value LaneMath::widen(Value element, DType dtype) const {
  if (dtype == DType::F32) return b_.convert("bitcast", element, kF32);
  if (dtype == DType::F16) return b_.convert("extf", b_.convert("bitcast", element, kF16), kF32);
  if (dtype == DType::BF16) return machine_.widen_bfloat(element);
  if (is_float8(dtype)) return machine_.widen_float8(element, dtype);
  ISOBIT_ASSERT(class_of(dtype) == DTypeClass::Signed || class_of(dtype) == DTypeClass::Unsigned);
  return b_.resize(element, 64, class_of(dtype) == DTypeClass::Signed);
}

Value LaneMath::narrow(Value value, DType dtype) const {
  if (dtype == DType::F32) return b_.convert("bitcast", value, kI32);
  if (dtype == DType::BF16) return machine_.round_to_bfloat(value);
  if (is_float8(dtype)) return machine_.round_to_float8(value, dtype);
  if (dtype == DType::F16) {
    // LLVM would otherwise do the last operation in f16, on instructions that we haven't checked.
    return b_.convert("bitcast", b_.convert("truncf", machine_.fence(value), kF16), int_type(16));
  }
  return b_.resize(value, size_of(dtype) * 8);
}

Lanes LaneMath::convert(const language::Node& node, language::Type from,
                        const Lanes& operand) const {
  const Value value = operand.is_uniform() ? operand.value : expand(operand);
  switch (node.op) {
    case Op::Widen:
      return {widen(value, from.dtype)};
    case Op::Narrow:
      return {narrow(value, node.type.dtype)};
    case Op::ToFloat:
      return {b_.convert("sitofp", value, kF32)};
    case Op::ToInt:
      return {b_.intrinsic("fptosi.sat", {value}, kI64.with_lanes(value.type.lanes))};
    case Op::FromBits:
      return {b_.convert("bitcast", b_.resize(value, 32), kF32)};
    default:
      ISOBIT_UNREACHABLE();
  }
}

Lanes LaneMath::bits(const Lanes& operand, bool with_one_nan) const {
  constexpr int kCanonicalNan = 0x7fc00000;
  Value bits = b_.convert("bitcast", operand.value, kI32);
  if (with_one_nan) {
    const Value is_nan = b_.compare(FloatCompare::Unordered, operand.value, operand.value);
    bits = b_.select(is_nan, b_.constant(bits.type, kCanonicalNan), bits);
  }
  return {b_.resize(bits, 64)};
}

// Whether all lanes provably lie in one interval [q * multiple, (q + 1) * multiple).
bool LaneMath::stays_between_multiples(const Lanes& lanes, int64_t multiple) const {
  const int64_t interval = std::gcd(lanes.modulus, multiple);
  const int64_t last = lanes.residue % interval + lanes.step * (width_ - 1);
  return 0 <= last && last < interval;
}

Lanes LaneMath::compare_ramps(Op op, const Lanes& a, const Lanes& b) const {
  const int64_t modulus = std::min(a.modulus, b.modulus);
  const int64_t residue = a.residue - b.residue - (op == Op::LessEqual ? 1 : 0);
  if (stays_between_multiples(ramp({}, a.step - b.step, modulus, residue), modulus)) {
    return {apply_to_integers(op, {a.value, b.value})};
  }
  return {.value = apply_to_integers(op, {expand(a), expand(b)}),
          .monotone = [math = *this, op, a, b](Value which) {
            return math.apply_to_integers(op, {math.lane(a, which), math.lane(b, which)});
          }};
}

// The operations on scalar Ints whose result needs no vector, or whose low bits are known.
std::optional<Lanes> LaneMath::apply_to_ramps(Op op, const Lanes& a, const Lanes& b) const {
  const auto first = [&] { return apply_to_integers(op, {a.value, b.value}, b.constant); };
  const int64_t common = std::min(a.modulus, b.modulus);
  if (!is_small(a.step) || !is_small(b.step)) return std::nullopt;
  switch (op) {
    case Op::Add:
      return ramp(first(), a.step + b.step, common, a.residue + b.residue);
    case Op::Sub:
      return ramp(first(), a.step - b.step, common, a.residue - b.residue);
    case Op::Mul: {
      if (a.constant && !b.constant) return apply_to_ramps(op, b, a);
      const int64_t factor = b.constant.value_or(Lanes::kMaxModulus);
      if (b.step != 0 || (a.step != 0 && !is_small(factor))) return std::nullopt;
      const int64_t modulus =
          std::gcd(a.modulus * b.modulus, std::gcd(a.modulus * b.residue, b.modulus * a.residue));
      return ramp(first(), a.step * factor, modulus, a.residue * b.residue);
    }
    case Op::Div:
    case Op::Mod:
      if (b.constant.value_or(0) <= 0 || !stays_between_multiples(a, *b.constant)) break;
      if (op == Op::Div) return Lanes{first()};
      return ramp(first(), a.step, std::gcd(a.modulus, *b.constant), a.residue);
    case Op::Less:
    case Op::LessEqual:
      return compare_ramps(op, a, b);
    default:
      break;
  }
  return std::nullopt;
}

Lanes LaneMath::apply(Op op, std::span<const Lanes> operands) const {
  const Lanes& last = operands.back();
  const bool scalars = std::ranges::none_of(operands, &Lanes::is_vector);
  if (scalars && last.value.type == kI64 && operands.size() == 2) {
    if (const auto result = apply_to_ramps(op, operands[0], last)) return *result;
  }
  if (scalars && op == Op::Select && operands[1].step == last.step) {
    const Lanes& then = operands[1];
    const int64_t modulus =
        std::gcd(std::min(then.modulus, last.modulus), then.residue - last.residue);
    return ramp(b_.select(operands[0].value, then.value, last.value), last.step, modulus,
                last.residue);
  }
  const bool uniform = std::ranges::all_of(operands, &Lanes::is_uniform);
  Values values;
  for (const Lanes& operand : operands) values.push_back(uniform ? operand.value : expand(operand));
  if (op == Op::Select) return {b_.select(values[0], values[1], values[2])};
  if (last.value.type.kind == Type::Float) return {apply_to_floats(op, values)};
  Lanes result{apply_to_integers(op, values, last.constant)};
  if (op == Op::Not && last.monotone) {
    result.monotone = [&b = b_, at = last.monotone](Value which) { return b.negate(at(which)); };
  }
  return result;
}

Lanes LaneMath::apply(Op op, const Lanes& a, const Lanes& b) const {
  return apply(op, std::array{a, b});
}

Lanes LaneMath::scale_add(const Lanes& a, int64_t factor, const Lanes& b) const {
  return apply(Op::Add, apply(Op::Mul, a, integer(factor)), b);
}

// No operation carries a fast-math flag, so LLVM neither fuses nor reorders them.
Value LaneMath::apply_to_floats(Op op, const Values& operands) const {
  const Value a = operands.front();
  const Value b = operands.back();
  switch (op) {
    case Op::Add:
      return b_.arith("addf", a, b);
    case Op::Sub:
      return b_.arith("subf", a, b);
    case Op::Mul:
      return b_.arith("mulf", a, b);
    case Op::Div:
      return b_.arith("divf", a, b);
    case Op::Min:
      return b_.arith("minimumf", a, b);
    case Op::Max:
      return b_.arith("maximumf", a, b);
    case Op::Neg:
      return b_.op("arith.negf", operands, a.type);
    case Op::Abs:
      return b_.intrinsic("fabs", operands, a.type);
    case Op::Fma:
      return b_.intrinsic("fma", operands, a.type);
    case Op::Sqrt:
      return b_.intrinsic("sqrt", operands, a.type);
    case Op::Less:
      return b_.compare(FloatCompare::Less, a, b);
    case Op::LessEqual:
      return b_.compare(FloatCompare::LessEqual, a, b);
    case Op::Equal:
      return b_.compare(FloatCompare::Equal, a, b);
    default:
      ISOBIT_UNREACHABLE();
  }
}

Value LaneMath::apply_to_integers(Op op, const Values& operands,
                                  std::optional<int64_t> known) const {
  const Value a = operands.front();
  const Value b = operands.back();
  switch (op) {
    case Op::Add:
      return b_.arith("addi", a, b);
    case Op::Sub:
      return b_.arith("subi", a, b);
    case Op::Mul:
      return b_.arith("muli", a, b);
    case Op::Div:
    case Op::Mod:
      if (known <= 0 || !std::has_single_bit<uint64_t>(*known)) return divide(op, a, b);
      if (op == Op::Mod) return b_.arith("andi", a, *known - 1);
      return b_.arith("shrsi", a, std::countr_zero<uint64_t>(*known));
    case Op::Min:
      return b_.arith("minsi", a, b);
    case Op::Max:
      return b_.arith("maxsi", a, b);
    case Op::Neg:
      return b_.arith("muli", a, -1);
    case Op::Abs:
      return b_.arith("maxsi", a, b_.arith("muli", a, -1));
    case Op::Shl:
      return b_.arith("shli", a, b_.arith("andi", b, 63));
    case Op::Shr:
      return b_.arith("shrsi", a, b_.arith("andi", b, 63));
    case Op::And:
      return b_.arith("andi", a, b);
    case Op::Or:
      return b_.arith("ori", a, b);
    case Op::Xor:
      return b_.arith("xori", a, b);
    case Op::Not:
      return b_.negate(a);
    case Op::Less:
      return b_.compare(IntCompare::Less, a, b);
    case Op::LessEqual:
      return b_.compare(IntCompare::LessEqual, a, b);
    case Op::Equal:
      return b_.compare(IntCompare::Equal, a, b);
    default:
      ISOBIT_UNREACHABLE();
  }
}

// Floor division or its remainder. The hardware never sees the divisors that can trap: 0 and -1.
Value LaneMath::divide(Op op, Value a, Value b) const {
  const Value traps = b_.compare(IntCompare::UnsignedLess, b_.arith("addi", b, 1), 2);
  const Value divisor = b_.select(traps, b_.constant(b.type, 1), b);
  const Value remainder = b_.arith("remsi", a, divisor);
  const Value below = b_.compare(IntCompare::Less, remainder, 0);
  const Value above = b_.compare(IntCompare::Less, b_.constant(b.type, 0), remainder);
  const Value rounded_up = b_.select(b_.compare(IntCompare::Less, divisor, 0), above, below);
  if (op == Op::Mod) return b_.select(rounded_up, b_.arith("addi", remainder, divisor), remainder);
  const Value floor = b_.arith("subi", b_.arith("divsi", a, divisor), b_.resize(rounded_up, 64));
  return b_.select(traps, b_.arith("muli", a, b), floor);
}

}  // namespace isobit::codegen::map
