// The core IR: a kernel with its types and static sizes filled in and its functions inlined.
//
// A program is a list of stores over a graph of pure scalar expressions. Equal expressions are one
// node, and a node's operands always precede it. reference/ defines what each operation means.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "isobit/dtype.h"
#include "isobit/signature.h"
#include "language/source.h"

namespace isobit::language {

using NodeId = int;
using VarId = int;
using TensorId = int;

// Arithmetic is on Int (64 bits, wrapping) and Float (f32). An Element is a value as it is stored.
// Only Widen looks inside one, so a copy keeps NaN payloads.
struct Type {
  enum Kind : uint8_t { Int, Float, Bool, Element } kind = Int;
  DType dtype = DType::F32;  // Of an Element.

  friend bool operator==(Type, Type) = default;
};

enum class Op : uint8_t {
  Const,  // `value`: an Int, a Bool (0 or 1), or the bits of a Float or an Element.
  Size,   // The dyn size numbered `value`.
  Var,    // The index variable numbered `value`.
  Load,   // Tensor `value` at the operands. Zero if an index on a `checked` axis is out of range.
  Let,    // Let `value` at the operands.

  Carried,  // What variable `value` of a Loop holds as a turn begins. It counts as loaded data.
  Result,   // What the carry numbered `value` of its operand, a Loop, holds at the end.

  Widen,     // Element to Float or Int, exactly.
  Narrow,    // Float to a float Element (nearest, ties to even); Int to an integer one (wraps).
             // The 8-bit floats saturate.
  ToFloat,   // Int to Float: nearest, ties to even.
  ToInt,     // Float to Int: toward zero, saturating; NaN gives 0.
  Bits,      // Float to its bits, as an Int in [0, 2^32). Every NaN gives 0x7fc00000.
  FromBits,  // The low 32 bits of an Int as a Float.
  // Its first operand, which works out the element of the encoded tensor `value` at the other
  // operands. It adds no meaning, and lets a main loop read many such elements at once.
  Decoded,
  Exp2,  // Float to a bf16 Element: the nearest to 2^x, once x is rounded to a multiple of
         // 2^-10. Both round ties to even, and a power below 2^-126 gives 0.

  // clang-format off
  Add, Sub, Mul, Neg, Abs,  // On Ints or Floats.
  Div,                      // On Ints it rounds toward -inf, and by zero gives 0.
  Min, Max,                 // On Floats a NaN operand gives NaN, and -0 is less than +0.
  Fma, Sqrt,                // Floats only.
  Mod,                      // Ints only. It has the divisor's sign, and by zero gives 0.
  Shl, Shr,                 // Ints only. The count is taken modulo 64, and Shr keeps the sign.
  And, Or, Xor,             // Ints or Bools. Both operands are evaluated.
  Not,                      // Bools only.
  Less, LessEqual, Equal,   // Ints or Floats; false if either is NaN.
  Select,                   // (condition, then, else). The arm not chosen reads no memory.
  // clang-format on

  // Reductions run variable `value` over its extent. Operands: (condition, term), and a term whose
  // condition is false reads no memory and counts as the identity.
  Sum,    // Floats: the fixed tree of docs/numerics.md. Ints: exact.
  Fold,   // Adds in ascending order, from +0. With (condition, a, c), total = fma(a, c, total).
  MaxOf,  // By Max, from -inf or the least Int.
  Dot,    // Operands (a, b): Elements of one float dtype. The Float that the matrix unit gives.
          // With a third, a Float, the unit goes on from that in place of 0.

  // Operands (first, last, carries...). Variable `value` runs from first to last - 1. Each carry is
  // three operands: its Carried node, its first value, and its next. Only a Result reads a Loop.
  Loop,
};

constexpr bool is_arithmetic(Op op) { return op >= Op::Add && op <= Op::Select; }
constexpr bool is_reduction(Op op) { return op >= Op::Sum; }
// Whether the first operand is a condition that decides which of the others are evaluated.
constexpr bool is_conditional(Op op) {
  return op == Op::Select || (is_reduction(op) && op < Op::Dot);
}

struct Node {
  Op op = Op::Const;
  Type type;
  int64_t value = 0;
  std::vector<NodeId> operands;
  // Of a Load: bit i is set if index i depends on loaded data, and so must be tested at run time.
  // The other indices are proved in range wherever the load is evaluated.
  uint8_t checked = 0;
  Span span;  // Where it first appeared. Not part of a node's identity.
};

// What a tensor's bytes or words stand for. See encodings.h.
enum class Encoding : uint8_t {
  Plain,
  E2m1,
  U4,
  I4,
  E8m0,
  PackedE2m1,
  PackedU4,
  PackedBf16,
  Headers,  // These two follow each PackedBf16.
  Escapes,
};

// An extent is a node made of Const, Size and Int arithmetic only.
struct Tensor {
  std::string name;
  DType dtype = DType::F32;
  std::vector<NodeId> shape;  // Extents.
  Role role = Role::Input;
  bool is_index = false;  // Declared as `index`.
  Encoding encoding = Encoding::Plain;
};

// Each variable is bound in one place: a store, a let, a reduction or a loop.
struct Variable {
  std::string name;
  // It runs over [0, extent). A let's parameter has an extent only if the checker could prove that
  // every evaluated use stays within one.
  std::optional<NodeId> extent;
  // A Loop binds it, and Carried reads it. Its extent bounds nothing, and only serves estimates.
  bool is_carried = false;
};

struct Let {
  std::string name;
  std::vector<VarId> parameters;
  NodeId body = 0;  // Uses earlier lets only.
  Span span;
  // It is a link in a chain of lets whose calls multiply, as the stages of a butterfly do, so its
  // values must be kept to be used again. All its parameters have extents.
  bool multiplies = false;
};

// The values of `candidate` at which `condition` holds, in order of `score`, an Int or a Float.
// A higher score beats a lower one, any score beats NaN, and ties go to the lower candidate.
struct Contest {
  VarId candidate = 0;
  NodeId condition = 0;
  NodeId score = 0;
  Span span;
};

// A `top`. Its node says in reductions which candidate is at `place` in the contest. This record
// adds no meaning, and lets the planner and the reference find the same candidate faster.
struct Selection {
  NodeId node = 0;
  Contest contest;
  NodeId place = 0;
  int passes = 0;  // That the node makes over the candidates, or 0 if it compares all pairs.
};

// For each value of `variables` at which `condition` holds: tensor[indices] = value.
// The indices are the variables themselves, in order, unless the store is a scatter. A scatter
// writes nothing where an index on a `checked` axis is out of range, and of the values that meet at
// one element it keeps that of the lexicographically highest variables.
// No two stores write one tensor. An output is never read, nor is an inout that a scatter writes.
// A load of any other inout gives its value from before the call.
struct Store {
  TensorId tensor = 0;
  std::vector<VarId> variables;
  std::vector<NodeId> indices;
  uint8_t checked = 0;
  NodeId condition = 0;
  NodeId value = 0;  // An Element of the tensor's dtype.
  Span span;
};

// Must hold for the dyn sizes of each call.
struct Requirement {
  NodeId condition = 0;
  std::string text;
};

class Program {
 public:
  std::string name;
  std::shared_ptr<const Source> source;
  std::vector<std::string> dyn_sizes;  // As in the Signature.
  std::vector<Tensor> tensors;         // The Signature's parameters, then any temporaries.
  std::vector<Variable> variables;
  std::vector<Let> lets;
  std::vector<Selection> selections;
  std::vector<Store> stores;
  std::vector<Requirement> requirements;

  // The reference is invalidated when a node is added.
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  int node_count() const { return static_cast<int>(nodes_.size()); }

  // Returns the one node equal to this. Int and Bool constants and their identities are folded.
  NodeId add(Node node);
  NodeId integer(int64_t value);
  NodeId boolean(bool value);
  NodeId variable(VarId id);
  // For a pass that then adds them all anew, and corrects every NodeId above.
  void clear_nodes();
  VarId add_variable(Variable variable);
  // Any operation whose type follows from its operands: from Widen to Select, except Narrow.
  NodeId apply(Op op, std::vector<NodeId> operands, Span span = {});

  // The value of an Int or Bool Const.
  std::optional<int64_t> constant(NodeId id) const;
  // The value of an extent, or of a comparison or Select of extents. It allocates nothing.
  int64_t evaluate(NodeId extent, std::span<const int64_t> dyn) const;
  // The variables that a node depends on and doesn't itself bind, ascending.
  const std::vector<VarId>& free_variables(NodeId id) const { return free_[id]; }
  bool depends_on(NodeId id, VarId variable) const;
  bool is_variable(NodeId id, VarId variable) const;

 private:
  std::vector<Node> nodes_;
  std::vector<std::vector<VarId>> free_;
  std::unordered_multimap<uint64_t, NodeId> by_hash_;
};

bool is_scatter(const Program& program, const Store& store);

// Whether the node is Select(condition, value, zero), as a `where` makes the operands of a Dot.
bool is_masked(const Program& program, const Node& node);

// Every node that the roots reach, ascending. It doesn't follow a Let into its body.
std::vector<NodeId> reachable(const Program& program, std::span<const NodeId> roots);

// The condition, the indices and the value, in that order.
std::vector<NodeId> roots_of(const Store& store);

// The Loads that those reach, ascending: all of them, or those of one tensor.
std::vector<NodeId> loads_of(const Program& program, const Store& store,
                             std::optional<TensorId> tensor = std::nullopt);

// `root` with variables replaced by expressions. Reductions that change get fresh variables.
NodeId substitute(Program& program, NodeId root, const std::unordered_map<VarId, NodeId>& values);

// Readable text that holds all that decides the stores' results. It numbers nodes and variables in
// order of use, so equal stores print alike in any program.
std::string to_string(const Program& program, std::span<const Store> stores);
std::string to_string(const Program& program);

}  // namespace isobit::language
