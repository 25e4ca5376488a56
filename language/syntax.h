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
  } kind = Absent;
  std::string text;
  Span span;
  std::vector<Expr> operands;
  int64_t value = 0;
  int depth = 1;

  // The operands of a Reduce. `top` has its rank after its one term.
  enum Part : uint8_t { Variable, Extent, Condition, Term, SecondTerm, Rank = SecondTerm };
};

struct Identifier {
  std::string text;
  Span span;
};

struct LetSyntax {
  Identifier name;
  std::vector<Identifier> parameters;
  Expr body;
};

struct StoreSyntax {
  Expr target;  // An Index.
  Expr value;
  Expr condition;
  size_t lets_above = 0;
  std::vector<Identifier> variables;  // Filled in by resolve(), in order of appearance.
};

struct FunctionSyntax {
  Identifier name;
  std::vector<Identifier> parameters;
  std::vector<LetSyntax> locals;
  Expr result;
};

// The functions of one source.
struct Library {
  std::map<std::string, FunctionSyntax, std::less<>> functions;
  std::shared_ptr<const Library> prelude;  // Null in the prelude itself.
};

struct ParameterSyntax {
  Identifier name;
  Role role = Role::Input;
  Identifier type;
  std::vector<Expr> shape;
};

struct KernelSyntax {
  Identifier name;
  Span declaration;                   // From the name to just before the body.
  std::vector<Identifier> generics;   // Types and sizes between angle brackets.
  std::vector<Identifier> dyn_names;  // Each name that follows `dyn`.
  std::vector<ParameterSyntax> parameters;
  std::vector<Expr> requirements;
  std::vector<LetSyntax> lets;
  std::vector<StoreSyntax> stores;
  std::shared_ptr<const Library> library;
};

struct FileSyntax {
  std::vector<FunctionSyntax> functions;
  std::vector<KernelSyntax> kernels;
};

// The dtype with exactly this name. Kernel text doesn't take the frameworks' spellings.
inline std::optional<DType> dtype_named(std::string_view name) {
  const auto dtype = parse_dtype(name);
  return dtype && name_of(*dtype) == name ? dtype : std::nullopt;
}

// Calls `visit` on `expr` and on all inside it, parents first.
template <typename Visit>
void for_each_part(const Expr& expr, const Visit& visit) {
  visit(expr);
  for (const Expr& operand : expr.operands) for_each_part(operand, visit);
}

}  // namespace isobit::language
