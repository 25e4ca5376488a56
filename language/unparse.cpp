#include "language/unparse.h"

#include <span>

#include <fmt/format.h>

#include <map>

#include "language/precedence.h"

namespace isobit::language {
namespace {

// An `if` takes all that follows it, so it needs brackets beside any operator.
constexpr int kAnything = Or - 1;

template <typename Items, typename Print>
std::string joined(const Items& items, const Print& print) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ", ").append(print(item));
  return text;
}

std::string name_text(const Identifier& name) { return (name.is_dyn ? "dyn " : "") + name.text; }

int binding_of(const Expr& expr) {
  if (expr.kind == Expr::If) return kAnything;
  if (expr.kind == Expr::Binary) return *precedence_of(expr.text);
  return expr.kind == Expr::Unary && expr.text == "not" ? Not : Sign;
}

std::string print(const Expr& expr, int loosest = kAnything);

std::string list_text(const std::vector<Expr>& items) {
  return joined(items, [](const Expr& item) { return print(item); });
}

std::string binary_text(const Expr& expr) {
  const int own = binding_of(expr);
  const char* space = expr.is_tight && own > Not ? "" : " ";
  return print(expr.operands[0], own == Compare ? own + 1 : own) + space + expr.text + space +
         print(expr.operands[1], own + 1);
}

std::string reduction_text(const Expr& expr) {
  const auto part = [&](std::string_view before, Expr::Part index, int loosest = kAnything) {
    const Expr& operand = expr.operands[index];
    return operand.kind == Expr::Absent ? "" : std::string(before) + print(operand, loosest);
  };
  const bool has_rank = expr.text == "top";
  return expr.text + "(" + (has_rank ? part("", Expr::Rank) + ", " : "") +
         part("", Expr::Variable) + part(" < ", Expr::Extent, BitOr) +
         part(" where ", Expr::Condition) + part(" from ", Expr::Start) + part(": ", Expr::Term) +
         (has_rank ? "" : part(", ", Expr::SecondTerm)) + ")";
}

// Each on a line of its own, and one step further in than the braces.
std::string braced(std::span<const Expr> statements, const Expr* result) {
  std::string lines;
  for (const Expr& statement : statements) lines += "\n  " + print(statement);
  if (result != nullptr) lines += "\n  return " + print(*result);
  std::string text = "{";
  for (const char letter : lines) text += letter == '\n' ? "\n  " : std::string(1, letter);
  return text + "\n  }";
}

std::string loop_text(const Expr& loop) {
  const Expr& first = loop.operands[Expr::First];
  return fmt::format("for {}{} < {} {}",
                     first.kind == Expr::Absent ? "" : print(first, BitOr) + " <= ", loop.text,
                     print(loop.operands[Expr::Last], BitOr),
                     braced(std::span(loop.operands).subspan(Expr::Statements), nullptr));
}

std::string bare_text(const Expr& expr) {
  const std::vector<Expr>& parts = expr.operands;
  switch (expr.kind) {
    case Expr::Hole:
      return ":";
    case Expr::Index:
    case Expr::List:
      return expr.text + "[" + list_text(parts) + "]";
    case Expr::Call:
      return expr.text + "(" + list_text(parts) + ")";
    case Expr::Unary:
      return (expr.text == "not" ? "not " : expr.text) + print(parts[0], binding_of(expr));
    case Expr::Binary:
      return binary_text(expr);
    case Expr::If:
      return "if " + print(parts[0]) + " then " + print(parts[1]) + " else " + print(parts[2]);
    case Expr::Reduce:
      return reduction_text(expr);
    case Expr::Block:
      return braced(std::span(parts).first(parts.size() - 1), &parts.back());
    case Expr::Define:
    case Expr::Assign:
      return (expr.kind == Expr::Define ? "let " : "") + expr.text + " = " + print(parts[0]);
    case Expr::For:
      return loop_text(expr);
    default:
      return (expr.is_dyn ? "dyn " : "") + expr.text;
  }
}

std::string print(const Expr& expr, int loosest) {
  const int brackets = std::max(expr.brackets, binding_of(expr) < loosest ? 1 : 0);
  return std::string(brackets, '(') + bare_text(expr) + std::string(brackets, ')');
}

std::string let_text(const LetSyntax& let) {
  const std::string indices = joined(let.parameters, name_text);
  return fmt::format("  let {}{} = {}{}\n", let.name.text,
                     indices.empty() ? "" : "[" + indices + "]", print(let.body),
                     let.has_semicolon ? ";" : "");
}

std::string store_text(const StoreSyntax& store) {
  return fmt::format("  {} = {}{}{}\n",
                     store.target.operands.empty() ? store.target.text : print(store.target),
                     print(store.value),
                     store.condition.kind == Expr::Absent ? "" : " where " + print(store.condition),
                     store.has_semicolon ? ";" : "");
}

std::string kernel_text(const KernelSyntax& kernel) {
  std::string text = "kernel " + declaration_text(kernel) + " {\n";
  size_t lets_done = 0;
  for (const StoreSyntax& store : kernel.stores) {
    while (lets_done < store.lets_above) text += let_text(kernel.lets[lets_done++]);
    text += store_text(store);
  }
  while (lets_done < kernel.lets.size()) text += let_text(kernel.lets[lets_done++]);
  return text + "}";
}

// By their place in the source.
std::map<uint32_t, Span> functions_called(const KernelSyntax& kernel) {
  std::map<uint32_t, Span> called;
  std::vector<const FunctionSyntax*> pending;
  const auto note = [&](const Expr& expr) {
    const auto found = kernel.library->functions.find(expr.text);
    if (expr.kind != Expr::Call || found == kernel.library->functions.end()) return;
    const FunctionSyntax& function = found->second;
    if (called.emplace(function.text.offset, function.text).second) pending.push_back(&function);
  };
  for_each_expression(kernel, note);
  while (!pending.empty()) {
    const FunctionSyntax& function = *pending.back();
    pending.pop_back();
    for (const LetSyntax& local : function.locals) for_each_part(local.body, note);
    for_each_part(function.result, note);
  }
  return called;
}

}  // namespace

std::string unparse(const Expr& expr) { return print(expr); }

std::string declaration_text(const KernelSyntax& kernel) {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  for (const ParameterSyntax& parameter : kernel.parameters) {
    (parameter.role == Role::Output ? outputs : inputs)
        .push_back(fmt::format("{}{}{}: {}", parameter.is_packed ? "packed " : "",
                               parameter.role == Role::InOut ? "inout " : "", parameter.name.text,
                               print(parameter.type)));
  }
  std::string text = kernel.name.text;
  if (!kernel.generics.empty()) {
    text += fmt::format("<{}{}>", joined(kernel.generics, name_text),
                        kernel.generics_end_in_comma ? ", " : "");
  }
  text += fmt::format("({}{})", fmt::join(inputs, ", "),
                      kernel.inputs_end_in_comma && !inputs.empty() ? ", " : "");
  if (!outputs.empty()) text += fmt::format(" -> ({})", fmt::join(outputs, ", "));
  if (!kernel.requirements.empty()) text += " requires " + list_text(kernel.requirements);
  return text;
}

std::string unparse(const Definition& kernel) {
  const auto written = [&](Span span) {
    return kernel.source->text.substr(span.offset, span.length);
  };
  const KernelSyntax& syntax = *kernel.syntax;
  std::string text;
  for (const auto& [offset, span] : functions_called(syntax)) text += written(span) + "\n";
  return text + (syntax.is_as_written ? written(syntax.text) : kernel_text(syntax)) + "\n";
}

}  // namespace isobit::language
