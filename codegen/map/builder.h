// The operations that the emitter builds its code from, in upstream MLIR dialects.
#pragma once

#include <optional>
#include <set>

#include "codegen/map/mlir_module.h"

namespace isobit::codegen::map {

// The values are MLIR's. The float comparisons are false if an operand is NaN, but for Unordered.
enum class IntCompare { Equal = 0, NotEqual = 1, Less = 2, LessEqual = 3, UnsignedLess = 6 };
enum class FloatCompare { Equal = 1, Less = 4, LessEqual = 5, Unordered = 14 };

class Builder {
 public:
  enum class Contents { Undefined, Zeros };

  explicit Builder(MlirModule& module) : module_(module) {}

  MlirModule& module() const { return module_; }

  Value op(std::string_view name, const Values& operands, Type result,
           std::string_view attributes = {});
  // An arith operation whose result has the type of its operands: arith("addf", a, b).
  Value arith(std::string_view name, Value a, Value b);
  Value arith(std::string_view name, Value a, int64_t b);
  Value intrinsic(std::string_view name, const Values& operands, std::optional<Type> result);
  // Inline assembly that stays in order with its like.
  Value assembly(std::string_view text, std::string_view constraints, const Values& operands,
                 std::optional<Type> result);
  Value call(Value function, const Values& operands, std::optional<Type> result);

  // Every lane holds these bits.
  Value constant(Type type, int64_t bits);
  Value index(int64_t value) { return constant(kI64, value); }
  // 0, step, 2 * step, ...
  Value ramp(int lanes, int64_t step);

  Value compare(IntCompare how, Value a, Value b);
  Value compare(IntCompare how, Value a, int64_t b);
  Value compare(FloatCompare how, Value a, Value b);
  Value select(Value condition, Value a, Value b);
  // In these two, and as the condition of a branch, no value stands for true.
  Value both(Value a, Value b);
  Value negate(Value condition);

  // An arith conversion, lane by lane, to the scalar type `to`: convert("extf", half, kF32).
  Value convert(std::string_view name, Value value, Type to);
  // Truncates or extends integers.
  Value resize(Value value, int bits, bool is_signed = false);
  Value bitcast(Value value, Type to);

  // These treat a scalar as a vector of one lane.
  Value splat(Value value, int lanes);
  Value extract(Value vector, Value lane);
  Value extract(Value vector, int lane) { return extract(vector, index(lane)); }
  Value insert(Value vector, Value lane, Value scalar);
  Value pack(const Values& scalars);
  // `count` lanes: first, first + step, ...
  Value slice(Value vector, int first, int step, int count);

  // a[0], b[0], a[1], b[1], ...
  Value zip(Value a, Value b);

  Value field(Value tuple, int position);

  Value advance(Value pointer, Value count, Type element);
  Value load(Value pointer, Type type, int alignment);
  void store(Value pointer, Value value, int alignment);
  void atomic_max(Value pointer, Value value);
  Value stack_array(Type element, int count, int address_space);

  // The address of an array of bytes, which the first call with its name defines.
  Value global(std::string_view name, int bytes, int address_space, Contents contents);

  void when(Value condition, const std::function<void()>& body);
  Value choose(Value condition, const std::function<Value()>& then,
               const std::function<Value()>& otherwise);

  void loop(Value first, Value last, const std::function<void(Value)>& body);
  // Threads a value through body(i, value) for i in [0, count).
  Value fold(Value count, Value initial, const std::function<Value(Value, Value)>& body);
  // The same for several, and i in [first, last).
  Values carry(Value first, Value last, const Values& initial,
               const std::function<Values(Value, const Values&)>& body);

  void function(std::string_view symbol, std::span<const Type> parameters,
                std::string_view attributes, const std::function<void(const Values&)>& body);

 private:
  Value call_like(std::string_view name, const Values& operands, std::optional<Type> result,
                  std::string_view attributes);
  void yield(const Values& values);

  MlirModule& module_;
  std::set<std::string_view> globals_;
};

}  // namespace isobit::codegen::map
