// The type rules: builds operations from values of any type, widening where that is exact and
// refusing the rest.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "language/ir.h"
#include "language/traits.h"

namespace isobit::language {

// A node, and the text that it came from this time.
struct Value {
  NodeId node = 0;
  Span span;
  // An Int that was worked out from a quotient like 1 / N, which may have lost a remainder. If it
  // meets a float, the fraction was likely meant.
  bool is_fraction = false;
  bool is_literal = false;  // An Int that is written as a number, here or where it was named.
};

class Typing {
 public:
  explicit Typing(Program& program) : program_(program), traits_(program) {}

  Traits traits(NodeId id) { return traits_[id]; }
  [[noreturn]] void refuse(Span span, std::string_view problem, std::string_view remedy) const;

  NodeId number(Value value);  // An Int or a Float.
  NodeId real(Value value);
  NodeId integer(Value value);
  NodeId condition(Value value);
  NodeId float_constant(int64_t bits);

  // `and`, `or` and `if` read nothing that they exclude.
  NodeId unary(std::string_view symbol, Value operand, Span span);
  NodeId binary(std::string_view symbol, Value left, Value right, Span span);
  NodeId select(Value test, Value then, Value otherwise, Span span);
  NodeId apply(Op op, const std::vector<Value>& operands, Span span);
  NodeId cast(DType dtype, Value value);

  // The value as an Element of the tensor's dtype, if no cast is needed. `cast_name` is for errors.
  NodeId stored(const Tensor& tensor, std::string_view cast_name, Value value);
  // A `dot`'s operands, as Elements of one dtype that are zero where `test` is false.
  std::vector<NodeId> dot_operands(Value a, Value b, NodeId test);

 private:
  Type type_of(NodeId id) const { return program_[id].type; }
  std::string describe(NodeId id) const;
  NodeId narrow(DType dtype, NodeId number, Span span);
  NodeId zero(DType dtype);
  bool is_zero(NodeId id) const;
  bool fits(NodeId integer, DType dtype);
  // All Ints, or else all Floats.
  std::vector<NodeId> numbers(const std::vector<Value>& operands);
  NodeId logical(bool conjunction, NodeId left, NodeId right, Span span);

  Program& program_;
  TraitTable traits_;
};

}  // namespace isobit::language
