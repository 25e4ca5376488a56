#include "codegen/map/builder.h"

#include <array>

#include "support/error.h"

namespace isobit::codegen::map {
namespace {

// "f(0), f(1), ..."
template <typename Function>
std::string list(int count, const Function& item) {
  std::string text;
  for (int i = 0; i < count; ++i) text += fmt::format("{}{}", i == 0 ? "" : ", ", item(i));
  return text;
}

std::string no_bundles(size_t operands) {
  return fmt::format("operandSegmentSizes = array<i32: {}, 0>, op_bundle_sizes = array<i32>",
                     operands);
}

std::string literal(Type type, int64_t bits) {
  if (type.bits == 1) return bits != 0 ? "true" : "false";
  const uint64_t pattern = static_cast<uint64_t>(bits) & (~uint64_t{0} >> (64 - type.bits));
  return fmt::format("0x{:X}", pattern);
}

}  // namespace

Value Builder::op(std::string_view name, const Values& operands, Type result,
                  std::string_view attributes) {
  return module_.add(name, operands, {&result, 1}, attributes).front();
}

Value Builder::arith(std::string_view name, Value a, Value b) {
  return op(fmt::format("arith.{}", name), {a, b}, a.type);
}

Value Builder::arith(std::string_view name, Value a, int64_t b) {
  return arith(name, a, constant(a.type, b));
}

Value Builder::call_like(std::string_view name, const Values& operands, std::optional<Type> result,
                         std::string_view attributes) {
  if (result) return op(name, operands, *result, attributes);
  module_.add(name, operands, {}, attributes);
  return {};
}

Value Builder::intrinsic(std::string_view name, const Values& operands,
                         std::optional<Type> result) {
  return call_like("llvm.call_intrinsic", operands, result,
                   fmt::format(R"(intrin = "llvm.{}", {})", name, no_bundles(operands.size())));
}

Value Builder::assembly(std::string_view text, std::string_view constraints, const Values& operands,
                        std::optional<Type> result) {
  return call_like(
      "llvm.inline_asm", operands, result,
      fmt::format(R"(asm_string = "{}", constraints = "{}", has_side_effects)", text, constraints));
}

Value Builder::call(Value function, const Values& operands, std::optional<Type> result) {
  Values all{function};
  all.insert(all.end(), operands.begin(), operands.end());
  return call_like("llvm.call", all, result, no_bundles(all.size()));
}

Value Builder::constant(Type type, int64_t bits) {
  const std::string text = literal(type, bits);
  if (type == kBool) return op("arith.constant", {}, type, "value = " + text);
  const std::string value = type.lanes == 1 ? text : fmt::format("dense<{}>", text);
  return op("arith.constant", {}, type, fmt::format("value = {} : {}", value, to_string(type)));
}

Value Builder::ramp(int lanes, int64_t step) {
  const Type type = kI64.with_lanes(lanes);
  const auto lane = [&](uint64_t i) { return literal(kI64, static_cast<int64_t>(i * step)); };
  return op("arith.constant", {}, type,
            fmt::format("value = dense<[{}]> : {}", list(lanes, lane), to_string(type)));
}

Value Builder::compare(IntCompare how, Value a, Value b) {
  return op("arith.cmpi", {a, b}, kBool.with_lanes(a.type.lanes),
            fmt::format("predicate = {}", static_cast<int>(how)));
}

Value Builder::compare(IntCompare how, Value a, int64_t b) {
  return compare(how, a, constant(a.type, b));
}

Value Builder::compare(FloatCompare how, Value a, Value b) {
  return op("arith.cmpf", {a, b}, kBool.with_lanes(a.type.lanes),
            fmt::format("predicate = {}", static_cast<int>(how)));
}

Value Builder::select(Value condition, Value a, Value b) {
  return op("arith.select", {condition, a, b}, a.type);
}

Value Builder::both(Value a, Value b) { return a && b ? arith("andi", a, b) : a ? a : b; }

Value Builder::negate(Value condition) {
  return condition ? arith("xori", condition, 1) : constant(kBool, 0);
}

Value Builder::convert(std::string_view name, Value value, Type to) {
  return op(fmt::format("arith.{}", name), {value}, to.with_lanes(value.type.lanes));
}

Value Builder::resize(Value value, int bits, bool is_signed) {
  if (bits == value.type.bits) return value;
  const char* extension = is_signed ? "extsi" : "extui";
  return convert(bits < value.type.bits ? "trunci" : extension, value, int_type(bits));
}

Value Builder::bitcast(Value value, Type to) {
  return value.type == to ? value : op("llvm.bitcast", {value}, to);
}

Value Builder::splat(Value value, int lanes) {
  if (value.type.lanes == lanes) return value;
  const Value poison = op("llvm.mlir.poison", {}, value.type.with_lanes(lanes));
  return slice(insert(poison, index(0), value), 0, 0, lanes);
}

Value Builder::extract(Value vector, Value lane) {
  if (vector.type.lanes == 1) return vector;
  return op("llvm.extractelement", {vector, lane}, vector.type.with_lanes(1));
}

Value Builder::insert(Value vector, Value lane, Value scalar) {
  if (vector.type.lanes == 1) return scalar;
  return op("llvm.insertelement", {vector, scalar, lane}, vector.type);
}

Value Builder::pack(const Values& scalars) {
  const int lanes = static_cast<int>(scalars.size());
  Value vector = op("llvm.mlir.poison", {}, scalars.front().type.with_lanes(lanes));
  for (int lane = 0; lane < lanes; ++lane) vector = insert(vector, index(lane), scalars[lane]);
  return vector;
}

Value Builder::slice(Value vector, int first, int step, int count) {
  if (count == 1) return extract(vector, first);
  const auto lane = [&](int i) { return first + i * step; };
  return op("llvm.shufflevector", {vector, vector}, vector.type.with_lanes(count),
            fmt::format("mask = array<i32: {}>", list(count, lane)));
}

Value Builder::zip(Value a, Value b) {
  const int lanes = a.type.lanes;
  if (lanes == 1) return pack({a, b});
  const auto lane = [&](int i) { return i % 2 * lanes + i / 2; };
  return op("llvm.shufflevector", {a, b}, a.type.with_lanes(2 * lanes),
            fmt::format("mask = array<i32: {}>", list(2 * lanes, lane)));
}

Value Builder::field(Value tuple, int position) {
  if (tuple.type.kind != Type::Tuple) return tuple;
  return op("llvm.extractvalue", {tuple}, int_type(tuple.type.bits),
            fmt::format("position = array<i64: {}>", position));
}

Value Builder::advance(Value pointer, Value count, Type element) {
  // The least i32 marks an index that is an operand.
  return op("llvm.getelementptr", {pointer, count}, pointer.type,
            fmt::format("elem_type = {}, rawConstantIndices = array<i32: {}>", to_string(element),
                        INT32_MIN));
}

Value Builder::load(Value pointer, Type type, int alignment) {
  return op("llvm.load", {pointer}, type, fmt::format("alignment = {}", alignment));
}

void Builder::store(Value pointer, Value value, int alignment) {
  module_.add("llvm.store", std::array{value, pointer}, {},
              fmt::format("alignment = {}", alignment));
}

void Builder::atomic_max(Value pointer, Value value) {
  constexpr int kSignedMax = 7;
  constexpr int kRelaxed = 2;
  op("llvm.atomicrmw", {pointer, value}, value.type,
     fmt::format("bin_op = {}, ordering = {}", kSignedMax, kRelaxed));
}

Value Builder::stack_array(Type element, int count, int address_space) {
  Value array;
  module_.at_function_start([&] {
    array = op("llvm.alloca", {constant(kI32, count)}, pointer_type(address_space),
               "elem_type = " + to_string(element));
  });
  return array;
}

Value Builder::global(std::string_view name, int bytes, int address_space, Contents contents) {
  if (globals_.insert(name).second) {
    const std::string attributes = fmt::format(
        R"(sym_name = "{}", global_type = !llvm.array<{} x i8>, addr_space = {} : i32, )"
        "linkage = #llvm.linkage<internal>, alignment = 16{}",
        name, bytes, address_space,
        contents == Contents::Zeros ? ", constant, value = #llvm.zero" : "");
    module_.at_module_start([&] {
      module_.add("llvm.mlir.global", {}, {}, attributes, std::array{module_.region({}, nullptr)});
    });
  }
  return op("llvm.mlir.addressof", {}, pointer_type(address_space),
            fmt::format("global_name = @{}", name));
}

void Builder::yield(const Values& values) { module_.add("scf.yield", values, {}); }

void Builder::when(Value condition, const std::function<void()>& body) {
  if (!condition) return body();
  const auto then = module_.region({}, [&](const Values&) {
    body();
    yield({});
  });
  module_.add("scf.if", {&condition, 1}, {}, {}, std::array{then, module_.region({}, nullptr)});
}

Value Builder::choose(Value condition, const std::function<Value()>& then,
                      const std::function<Value()>& otherwise) {
  if (!condition) return then();
  Type type;
  const auto first = module_.region({}, [&](const Values&) {
    const Value value = then();
    type = value.type;
    yield({value});
  });
  const auto second = module_.region({}, [&](const Values&) { yield({otherwise()}); });
  return module_.add("scf.if", {&condition, 1}, {&type, 1}, {}, std::array{first, second})[0];
}

void Builder::loop(Value first, Value last, const std::function<void(Value)>& body) {
  const auto region = module_.region(std::array{kI64}, [&](const Values& arguments) {
    body(arguments[0]);
    yield({});
  });
  module_.add("scf.for", std::array{first, last, index(1)}, {}, {}, {&region, 1});
}

Value Builder::fold(Value count, Value initial, const std::function<Value(Value, Value)>& body) {
  const auto region = module_.region(std::array{kI64, initial.type}, [&](const Values& arguments) {
    yield({body(arguments[0], arguments[1])});
  });
  return module_.add("scf.for", std::array{index(0), count, index(1), initial}, {&initial.type, 1},
                     {}, {&region, 1})[0];
}

Values Builder::carry(Value first, Value last, const Values& initial,
                      const std::function<Values(Value, const Values&)>& body) {
  std::vector<Type> types{kI64};
  Values operands{first, last, index(1)};
  for (const Value value : initial) {
    types.push_back(value.type);
    operands.push_back(value);
  }
  const auto region = module_.region(types, [&](const Values& arguments) {
    yield(body(arguments[0], Values(arguments.begin() + 1, arguments.end())));
  });
  return module_.add("scf.for", operands, std::span(types).subspan(1), {}, {&region, 1});
}

void Builder::function(std::string_view symbol, std::span<const Type> parameters,
                       std::string_view attributes,
                       const std::function<void(const Values&)>& body) {
  const auto region = module_.region(parameters, [&](const Values& arguments) {
    body(arguments);
    module_.add("llvm.return", {}, {});
  });
  const auto parameter = [&](int i) { return to_string(parameters[i]); };
  module_.add("llvm.func", {}, {},
              fmt::format(R"(sym_name = "{}", function_type = !llvm.func<void ({})>, {})", symbol,
                          list(static_cast<int>(parameters.size()), parameter), attributes),
              {&region, 1});
}

}  // namespace isobit::codegen::map
