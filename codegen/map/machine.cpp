#include "codegen/map/machine.h"

#include "support/error.h"

namespace isobit::codegen::map {
namespace {

// NVPTX and AMDGPU number these alike.
constexpr int kGlobalSpace = 1;
constexpr int kSharedSpace = 3;

}  // namespace

Value Machine::load(const Address& address, Type type, Value condition) {
  return b_.or_zero(condition, [&] { return b_.load(address.pointer, type, address.alignment); });
}

void Machine::store(const Address& address, Value value, Value condition) {
  b_.when(condition, [&] { b_.store(address.pointer, value, address.alignment); });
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

Value Machine::shared_memory() {
  return b_.op("llvm.mlir.addressof", {}, pointer_type(kSharedSpace), "global_name = @exchange");
}

void Machine::barrier() { ISOBIT_UNREACHABLE(); }

Value Machine::shuffle_xor(Value, int) { ISOBIT_UNREACHABLE(); }

void Machine::define_kernel(const FunctionShape& shape, std::string_view attributes,
                            std::string_view block_intrinsic, std::string_view thread_intrinsic,
                            const Body& body) {
  if (shape.shared_bytes > 0) {
    const auto no_initializer = b_.module().region({}, nullptr);
    b_.module().add("llvm.mlir.global", {}, {},
                    fmt::format(R"(sym_name = "exchange", global_type = !llvm.array<{} x i8>, )"
                                "linkage = #llvm.linkage<internal>, addr_space = {} : i32, "
                                "alignment = 8",
                                shape.shared_bytes, kSharedSpace),
                    {&no_initializer, 1});
  }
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
