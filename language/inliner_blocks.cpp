// The inliner's blocks. Their names are bound as indices are, so that inlining confuses none.
#include "language/inliner.h"

namespace isobit::language {

Expr Inliner::block(const Expr& expr, const Scope& scope) {
  const size_t indices = indices_.size();
  const size_t locals = locals_.size();
  Scope inner = scope.inner();
  std::vector<Expr> parts;
  parts.reserve(expr.operands.size());
  for (const Expr& part : expr.operands) parts.push_back(statement(part, inner));
  indices_.resize(indices);
  locals_.resize(locals);
  return copy(expr, scope, std::move(parts));
}

// Or else the block's result.
Expr Inliner::statement(const Expr& expr, Scope& scope) {
  const auto bind = [&](Scope& in) {
    return locals_.emplace_back(bind_index({expr.text, expr.span}, in).text);
  };
  if (expr.kind == Expr::Define || expr.kind == Expr::Assign) {
    Expr result = copy(expr, scope, operands_of(expr, scope));
    if (expr.kind == Expr::Define) {
      result.text = bind(scope);
    } else if (const Meaning* meaning = scope.find(expr.text)) {
      // The resolver refuses it unless it is the block's own.
      if (meaning->value.kind == Expr::Name) result.text = meaning->value.text;
    }
    return result;
  }
  if (expr.kind != Expr::For) return expand(expr, scope);

  std::vector parts{expand(expr.operands[Expr::First], scope),
                    expand(expr.operands[Expr::Last], scope)};
  const size_t indices = indices_.size();
  const size_t locals = locals_.size();
  Scope inner = scope.inner();
  const std::string variable = bind(inner);
  for (size_t i = Expr::Statements; i < expr.operands.size(); ++i) {
    parts.push_back(statement(expr.operands[i], inner));
  }
  indices_.resize(indices);
  locals_.resize(locals);
  Expr result = copy(expr, scope, std::move(parts));
  result.text = variable;
  return result;
}

}  // namespace isobit::language
