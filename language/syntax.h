// The syntax tree: kernels and functions as they were written.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "isobit/dtype.h"
#include "isobit/signature.h"
#include "language/source.h"

namespace isobit::language {

struct Library;

struct Expr {
  enum Kind : uint8_t {
    Absent,   // An optional part that was left out.
    Integer,  // `value`
    Float,    // The bits in `value`.
    Bool,     // `value`
    Name,     // text
    Index,    // text[operands]
    Call,     // text(operands)
    Unary,    // `text` is the operator.
    Binary,
    If,      // (condition, then, else)
    Reduce,  // text(variable < extent where condition: terms)
    Hole,    // The `:` of a slice.
    List,    // [operands], as the value of a setting.
    Block,   // { statements return last operand }, where a statement is one of the next three.
    Define,  // let text = operand
    Assign,  // text = operand
    For,     // for first <= text < last { statements }. `first` may be Absent.
  } kind = Absent;
  std::string text;
  Span span;
  std::vector<Expr> operands;
  int64_t value = 0;
  int depth = 1;
  bool is_dyn = false;    // It follows `dyn`.
  bool has_hole = false;  // It is a Hole, or holds one.

  // How it was written, so that it prints with the same tokens.
  int brackets = 0;
  bool is_tight = false;  // A Binary with no space before its operator.

  // Set by expand(). A Call's function is looked up in `home`, unless that is null, which makes it
  // a cast to a type parameter. A Name has a home if it meant no value where it was written.
  const Library* home = nullptr;
  bool is_chosen = false;  // A literal or a name that the kernel's options decide.

  // The operands of a Reduce. `top` has its rank after its one term. Start follows `from`.
  enum Part : uint8_t { Variable, Extent, Condition, Term, SecondTerm, Start, Rank = SecondTerm };
  // Those of a For.
  enum LoopPart : uint8_t { First, Last, Statements };
};

struct Identifier {
  std::string text;
  Span span;
  bool is_dyn = false;
};

struct LetSyntax {
  Identifier name;
  std::vector<Identifier> parameters;
  Expr body;
  bool has_semicolon = false;
};

struct StoreSyntax {
  Expr target;  // An Index.
  Expr value;
  Expr condition;
  size_t lets_above = 0;
  bool has_semicolon = false;
  std::vector<Identifier> variables;  // Filled in by resolve(), in order of appearance.
};

// A function's parameter: `a`, `a[i, j]` or `a(x, y)`.
struct Formal {
  Identifier name;
  enum Kind : uint8_t { Scalar, Indexed, Function } kind = Scalar;
  size_t arity = 0;  // Its number of indices or arguments.
};

struct FunctionSyntax {
  Identifier name;
  Span text;  // All of it, from `fn` on.
  std::vector<Formal> parameters;
  std::vector<LetSyntax> locals;
  Expr result;
  // Set by resolve(): it takes and names nothing but scalars, and calls only such functions of its
  // own source or of the prelude. Lowering inlines these, and expand() all the others.
  bool is_scalar = true;
};

struct ParameterSyntax {
  Identifier name;
  Role role = Role::Input;
  bool is_optional = false;
  // A Name or an Index, whose text is the dtype and whose operands are the axes. Before expand() it
  // may be an If that chooses among those.
  Expr type;
  bool is_packed = false;

  const std::vector<Expr>& shape() const { return type.operands; }
};

// `option name = value` or `let name = value` in a signature, or `name = value` in a variant.
struct Setting {
  Identifier name;
  Expr value;
  bool is_let = false;
};

struct KernelSyntax {
  Identifier name;
  std::string summary;               // The comment above it.
  Span declaration;                  // From the name to just before the body.
  Span text;                         // All of it, from `kernel` on.
  std::vector<Identifier> generics;  // Types and sizes between angle brackets.
  std::vector<ParameterSyntax> parameters;
  std::vector<Expr> requirements;
  std::vector<LetSyntax> lets;
  std::vector<StoreSyntax> stores;
  bool generics_end_in_comma = false;
  bool inputs_end_in_comma = false;

  // A kernel that expand() has made has none of these.
  std::vector<Setting> options;
  std::vector<FunctionSyntax> functions;
  std::optional<Identifier> base;  // Of a variant, which has only a name and settings besides.
  std::vector<Setting> settings;

  // Set by expand().
  std::shared_ptr<const Library> library;
  bool is_as_written = true;  // Whether `declaration` and `text` still say what it is.
  // Set by declare(): the tensors that a call passes, which differ where a parameter is encoded.
  std::vector<ParameterSyntax> arguments;
};

struct FileSyntax {
  std::vector<Identifier> imports;
  std::vector<FunctionSyntax> functions;
  std::vector<KernelSyntax> kernels;
};

// What one source defines, and what else it can call.
struct Library {
  std::map<std::string, FunctionSyntax, std::less<>> functions;
  std::vector<KernelSyntax> kernels;  // As they were written.
  std::vector<std::shared_ptr<const Library>> imports;
  std::shared_ptr<const Library> prelude;  // Null in the prelude itself.
};

// The dtype with exactly this name. Kernel text doesn't take the frameworks' spellings.
inline std::optional<DType> dtype_named(std::string_view name) {
  const auto dtype = parse_dtype(name);
  return dtype && name_of(*dtype) == name ? dtype : std::nullopt;
}

// Calls `visit` on `expr` and on all inside it, parents first.
template <typename AnExpr, typename Visit>
void for_each_part(AnExpr& expr, const Visit& visit) {
  visit(expr);
  for (auto& operand : expr.operands) for_each_part(operand, visit);
}

// The same for every expression of a kernel's parameters, requirements, lets and stores.
template <typename AKernel, typename Visit>
void for_each_expression(AKernel& kernel, const Visit& visit) {
  for (auto& parameter : kernel.parameters) for_each_part(parameter.type, visit);
  for (auto& requirement : kernel.requirements) for_each_part(requirement, visit);
  for (auto& let : kernel.lets) for_each_part(let.body, visit);
  for (auto& store : kernel.stores) {
    for (auto* part : {&store.target, &store.value, &store.condition}) for_each_part(*part, visit);
  }
}

inline bool is_read(const Expr& expr) {
  return expr.kind == Expr::Name || expr.kind == Expr::Index;
}

}  // namespace isobit::language
