#include "codegen/map/machine.h"

#include <bit>

#include "support/error.h"
#include "support/float8.h"

namespace isobit::codegen::map {
namespace {

// NVPTX and AMDGPU number these alike.
constexpr int kGlobalSpace = 1;
constexpr int kSharedSpace = 3;

// The widest load: 64 lanes of 8 bytes, at an interleave of 4.
constexpr int kZeroBytes = 2048;

}  // namespace

// An excluded load reads zeros that we own. Behind a branch it would be waited for at once.
Value Machine::load(const Address& address, Type type, Value condition) {
  if (!condition) return b_.load(address.pointer, type, address.alignment);
  ISOBIT_ASSERT(type.bytes() <= kZeroBytes);
  const Value zeros =
      b_.global("zeros", kZeroBytes, address.pointer.type.bits, Builder::Contents::Zeros);
  return b_.load(b_.select(condition, address.pointer, zeros), type, address.alignment);
}

void Machine::store(const Address& address, Value value, Value condition) {
  b_.when(condition, [&] { b_.store(address.pointer, value, address.alignment); });
}

Value Machine::fence(Value floats) {
  return b_.intrinsic("arithmetic.fence", {floats}, floats.type);
}

Value Machine::widen_bfloat(Value bits) {
  return b_.convert("bitcast", b_.arith("shli", b_.resize(bits, 32), 16), kF32);
}

// In integers, because x86's own conversion flushes subnormals.
Value Machine::round_to_bfloat(Value value) {
  constexpr int kQuietNan = 0x7fc0;
  const Value bits = b_.convert("bitcast", value, kI32);
  const Value odd = b_.arith("andi", b_.arith("shrui", bits, 16), 1);
  const Value biased = b_.arith("addi", bits, b_.arith("addi", odd, 0x7fff));
  const Value is_nan = b_.compare(FloatCompare::Unordered, value, value);
  return b_.resize(
      b_.select(is_nan, b_.constant(bits.type, kQuietNan), b_.arith("shrui", biased, 16)), 16);
}

// By way of f16, whose subnormals cost no processor any time.
Value Machine::widen_float8(Value codes, DType dtype) {
  constexpr int kSignAndCode = 0xbf80;
  constexpr int kQuietNan = 0x7e00;
  const Float8Format format = format_of(dtype);
  const Value extended = b_.resize(codes, 16, true);
  const Value moved = b_.arith("andi", b_.arith("shli", extended, 7), kSignAndCode);
  const Value is_nan =
      b_.compare(IntCompare::Equal, b_.arith("andi", extended, format.nan_mask), format.nan);
  const Value half = b_.select(is_nan, b_.constant(moved.type, kQuietNan), moved);
  const Value small = b_.convert("extf", b_.convert("bitcast", half, {Type::Float, 16}), kF32);
  return b_.arith("mulf", small, std::bit_cast<uint32_t>(format.f16_factor()));
}

Value Machine::round_to_float8(Value value, DType dtype) {
  const Float8Format format = format_of(dtype);
  const Value bits = b_.convert("bitcast", value, kI32);
  const Value magnitude = b_.arith("minui", b_.arith("andi", bits, 0x7fffffff),
                                   std::bit_cast<uint32_t>(format.greatest));
  const Value rounded =
      b_.arith("addf", b_.convert("bitcast", magnitude, kF32), format.rounder_bits());
  const Value subnormal =
      b_.arith("subi", b_.convert("bitcast", rounded, kI32), format.rounder_bits());
  const Value odd = b_.arith("andi", b_.arith("shrui", magnitude, 20), 1);
  const Value rebiased = b_.arith("subi", magnitude, ((127 - format.bias) << 23) - 0x7ffff);
  const Value normal = b_.arith("shrui", b_.arith("addi", rebiased, odd), 20);
  const Value is_small =
      b_.compare(IntCompare::Less, magnitude, (127 + format.least_exponent()) << 23);
  const Value code = b_.select(is_small, subnormal, normal);
  Value signed_code = b_.arith("ori", code, b_.arith("andi", b_.arith("shrui", bits, 24), 0x80));
  if (!format.has_minus_zero()) {
    signed_code = b_.select(b_.compare(IntCompare::Equal, code, 0), code, signed_code);
  }
  const Value is_nan = b_.compare(FloatCompare::Unordered, value, value);
  return b_.resize(b_.select(is_nan, b_.constant(bits.type, format.nan), signed_code), 8);
}

Value Machine::shared_memory(std::string_view name, int bytes) {
  return b_.global(name, bytes, kSharedSpace, Builder::Contents::Undefined);
}

void Machine::barrier() { ISOBIT_UNREACHABLE(); }

Value Machine::shuffle_xor(Value, int) { ISOBIT_UNREACHABLE(); }

Value Machine::max_in_wave(Value word, int wave) {
  for (int mask = wave / 2; mask >= 1; mask /= 2) {
    word = b_.arith("maxsi", word, shuffle_xor(word, mask));
  }
  return word;
}

void Machine::define_kernel(const FunctionShape& shape, std::string_view attributes,
                            std::string_view block_intrinsic, std::string_view thread_intrinsic,
                            const Body& body) {
  std::vector<Type> parameters;
  parameters.reserve(shape.arguments.size());
  for (const Argument& argument : shape.arguments) {
    parameters.push_back(argument.kind == Argument::Pointer ? pointer_type(kGlobalSpace) : kI64);
  }
  b_.function(shape.symbol, parameters, attributes, [&](const Values& arguments) {
    const Value block = b_.resize(b_.intrinsic(block_intrinsic, {}, kI32), 64);
    const Value thread = b_.resize(b_.intrinsic(thread_intrinsic, {}, kI32), 64);
    body(arguments, block, thread);
  });
}

std::unique_ptr<Machine> make_machine(Builder& builder, const Target& target) {
  if (!target.is_gpu()) return make_host_machine(builder);
  if (target.emulated) return make_emulated_machine(builder);
  if (target.vendor == Vendor::Amd) return make_amd_machine(builder);
  return make_nvidia_machine(builder, target);
}

}  // namespace isobit::codegen::map
