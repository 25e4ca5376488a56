// The core IR's scalar operations, on several neighbouring values of one variable at once.
//
// A value that is the same in all lanes, or that rises by a fixed step, stays a scalar. That is how
// contiguous accesses are recognised, and conditions that no vector can straddle.
#pragma once

#include <optional>
#include <span>

#include "codegen/map/machine.h"
#include "language/ir.h"

namespace isobit::codegen::map {

struct Lanes {
  // Above any vector's size in bytes, and small enough that products of two don't overflow.
  static constexpr int64_t kMaxModulus = 1 << 20;

  Value value;       // A vector, or a scalar: that of the first lane.
  int64_t step = 0;  // Of a scalar Int: lane i holds value + i * step.
  // Of a scalar Int: value = residue (mod modulus), a power of two.
  int64_t modulus = 1;
  int64_t residue = 0;
  std::optional<int64_t> constant;
  // Of a vector of Bools that changes at most once along the lanes: emits one lane on its own. Only
  // vectors at an edge need more than the first and the last.
  std::function<Value(Value)> monotone;

  bool is_vector() const { return value.type.lanes > 1; }
  bool is_uniform() const { return !is_vector() && step == 0; }
};

// The lanes that take part. A missing value stands for true.
struct Mask {
  Value uniform;                  // If false, none does.
  std::vector<Lanes> conditions;  // Vectors.
  Value whole;                    // Whether they hold in every lane.
  // The variable's range goes on for a whole vector on both sides of these lanes.
  bool has_margins = false;
  // It tests a load's bounds, so the zeros that the other lanes get may be used.
  bool is_checked = false;
};

// An Element is carried as the integer of its bits.
Type type_of(language::Type type);

class LaneMath {
 public:
  LaneMath(Builder& builder, Machine& machine, int width)
      : b_(builder), machine_(machine), width_(width) {}

  int width() const { return width_; }

  Lanes integer(int64_t value) const;
  Lanes constant(const language::Node& node) const;
  // A conversion node, of an operand whose type is `from`.
  Lanes convert(const language::Node& node, language::Type from, const Lanes& operand) const;
  Lanes bits(const Lanes& operand, bool with_one_nan) const;
  // Arithmetic, a comparison or a Select.
  Lanes apply(language::Op op, std::span<const Lanes> operands) const;
  Lanes apply(language::Op op, const Lanes& a, const Lanes& b) const;
  // a * factor + b
  Lanes scale_add(const Lanes& a, int64_t factor, const Lanes& b) const;

  // A value with all `width` lanes.
  Value expand(const Lanes& lanes) const;
  Value lane(const Lanes& lanes, Value which) const;
  Mask narrow(Mask mask, const Lanes& condition) const;
  // Whether the mask's conditions hold in one lane, and in any.
  Value holds_in(const Mask& mask, Value lane) const;
  Value holds_in_any(const Mask& mask) const;

 private:
  std::optional<Lanes> apply_to_ramps(language::Op op, const Lanes& a, const Lanes& b) const;
  Lanes compare_ramps(language::Op op, const Lanes& a, const Lanes& b) const;
  bool stays_between_multiples(const Lanes& lanes, int64_t multiple) const;
  Value apply_to_floats(language::Op op, const Values& operands) const;
  // `known` is the last operand's value, if that is a constant.
  Value apply_to_integers(language::Op op, const Values& operands,
                          std::optional<int64_t> known = std::nullopt) const;
  Value divide(language::Op op, Value a, Value b) const;
  Value widen(Value element, DType dtype) const;
  Value narrow(Value value, DType dtype) const;

  Builder& b_;
  Machine& machine_;
  int width_;
};

}  // namespace isobit::codegen::map
