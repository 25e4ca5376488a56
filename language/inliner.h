// Expands one kernel's expressions: it puts in the options' values, keeps the arms that they
// choose, and inlines every function but the scalar ones of the kernel's own source and of the
// prelude.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "language/expand.h"
#include "language/syntax.h"

namespace isobit::language {

class Inliner {
 public:
  // The lets that inlining needs are appended to those of `plain`.
  Inliner(const Source& source, const Variant& variant, KernelSyntax& plain, int& expanded);

  // Where errors point for a piece of the base kernel: at the variant, if that kernel is imported.
  Span place(Span span) const { return kernel_.place(span); }
  Identifier placed(Identifier name) const;

  // These tell it of the kernel's names, each before the first expression that sees it.
  void declare(const Identifier& name);
  void declare_optional(const Identifier& name, bool is_given);
  void declare_option(const Identifier& name, Expr value);

  // The signature can't hold a let, so all that it calls is written out.
  Expr in_signature(const Expr& expr);
  Expr type(const Expr& expr);
  LetSyntax let(const LetSyntax& let);
  StoreSyntax store(const StoreSyntax& store);

  // Whether an option or a function has changed anything so far.
  bool has_changed() const { return has_changed_; }

 private:
  struct Scope;

  // What a call or a function's name refers to.
  struct Target {
    std::string name;
    const Library* home = nullptr;          // Null for a type parameter.
    const FunctionSyntax* local = nullptr;  // If the kernel's body defines it.
  };

  struct Meaning {
    enum Kind : uint8_t { Value, Slice, Let, Function } kind = Value;
    Expr value;        // Of a Let, an element with its last indices missing.
    size_t arity = 0;  // Of all but a Value.
    // A Slice is expanded at each use, in the scope where it was written.
    const Expr* slice = nullptr;
    const Scope* scope = nullptr;
    Target function;
  };

  struct Scope {
    const Scope* outer = nullptr;
    const Library* library = nullptr;
    std::optional<Span> call;  // In imported text, the place in the source that uses it.
    bool sees_kernel = false;
    bool is_inlined = false;
    const std::vector<Expr>* holes = nullptr;  // The indices at which a slice is being read.
    std::map<std::string_view, Meaning> names;

    Span place(Span span) const { return call.value_or(span); }
    Scope inner() const { return {this, library, call, sees_kernel, is_inlined, holes}; }
    const Meaning* find(std::string_view name) const;
  };

  Expr expand(const Expr& expr, const Scope& scope);
  Expr dispatch(const Expr& expr, const Scope& scope);
  Expr copy(const Expr& expr, const Scope& scope, std::vector<Expr> operands = {});
  std::vector<Expr> operands_of(const Expr& expr, const Scope& scope);
  Expr conditional(const Expr& expr, const Scope& scope);
  Expr operation(const Expr& expr, const Scope& scope);
  void check_choice(const Expr& name, const Scope& scope) const;
  Expr reduction(const Expr& expr, const Scope& scope);
  Expr block(const Expr& expr, const Scope& scope);
  Expr statement(const Expr& expr, Scope& scope);
  Expr read(const Expr& expr, const Scope& scope);
  Expr substitute(const Meaning& meaning, const Expr& use, const Scope& scope);

  Target target_of(const Expr& name, const Scope& scope) const;
  Expr call(const Expr& expr, const Scope& scope);
  Expr given(const Expr& expr, const Scope& scope);
  Expr inline_call(const FunctionSyntax& function, const Expr& expr, const Scope& caller,
                   Scope& callee);
  Meaning argument(const Formal& formal, const Expr& expr, const Scope& scope);
  Meaning local(const LetSyntax& let, const Scope& scope);
  Meaning shared(const std::string& name, Expr value);
  Expr name_in_kernel(const std::string& name, std::vector<Identifier> indices, Expr value);

  Identifier bind_index(const Identifier& name, Scope& scope);
  std::string unused_name(const std::string& wish);
  void spend(size_t parts, Span span);
  [[noreturn]] void already_defined(const Identifier& name, const Scope& scope) const;

  const Source& source_;
  const KernelSyntax& base_;
  KernelSyntax& plain_;
  int& expanded_;
  Scope kernel_;
  std::map<std::string_view, const FunctionSyntax*> functions_;  // Those of the kernel's body.
  std::set<std::string_view> generics_;
  std::set<std::string_view> choices_;  // The names in the options' lists, as in a | b.
  std::map<std::string_view, bool> optional_;
  std::set<std::string, std::less<>> declared_;  // Sizes, types, tensors, and the lets so far.
  std::set<std::string> mentioned_;              // Every name in the kernel, new ones included.
  std::map<std::string, int> suffixes_;          // The last that unused_name() gave each name.
  std::vector<std::string> indices_;             // In scope here, outermost first.
  std::vector<std::string> locals_;              // Those of them that a block has named.
  bool in_signature_ = false;
  bool has_changed_ = false;
  int nesting_ = 0;
};

}  // namespace isobit::language
