#include "language/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <compare>

#include "language/builtins.h"
#include "language/encodings.h"
#include "language/library.h"
#include "language/precedence.h"
#include "language/unparse.h"

namespace isobit::language {
namespace {

bool is_negation(const Expr& expr) { return expr.kind == Expr::Unary && expr.text == "-"; }

std::optional<int64_t> integer_in(const Expr& expr) {
  if (expr.kind == Expr::Integer) return expr.value;
  const auto negated = is_negation(expr) ? integer_in(expr.operands[0]) : std::nullopt;
  return negated ? std::optional(-*negated) : std::nullopt;
}

// The names of `a | b | c`. It is empty for anything else but one name.
std::vector<const Expr*> alternatives_in(const Expr& expr) {
  if (expr.kind == Expr::Name) return {&expr};
  if (expr.kind != Expr::Binary || expr.text != "|" || expr.operands[1].kind != Expr::Name) {
    return {};
  }
  std::vector<const Expr*> names = alternatives_in(expr.operands[0]);
  if (!names.empty()) names.push_back(&expr.operands[1]);
  return names;
}

Callee callee_of(const Expr& name) {
  return name.home != nullptr ? find_function(*name.home, name.text) : Callee{};
}

bool is_function(const Expr& name) {
  return callee_of(name).function != nullptr || find_builtin(name.text) != nullptr;
}

// Two sources may each have a function of one name.
bool is_same_name(const Expr& a, const Expr& b) {
  const FunctionSyntax* first = callee_of(a).function;
  const FunctionSyntax* second = callee_of(b).function;
  return a.text == b.text && (first == nullptr || second == nullptr || first == second);
}

// The value of + - * / and % on whole numbers, unless it overflows or has a negative quotient.
std::optional<int64_t> arithmetic_in(const Expr& expr) {
  if (expr.kind != Expr::Binary) return integer_in(expr);
  const std::optional<int64_t> a = arithmetic_in(expr.operands[0]);
  const std::optional<int64_t> b = a ? arithmetic_in(expr.operands[1]) : std::nullopt;
  if (!a || !b) return std::nullopt;
  int64_t result = 0;
  if (expr.text == "+" && !__builtin_add_overflow(*a, *b, &result)) return result;
  if (expr.text == "-" && !__builtin_sub_overflow(*a, *b, &result)) return result;
  if (expr.text == "*" && !__builtin_mul_overflow(*a, *b, &result)) return result;
  if (*a < 0 || *b <= 0) return std::nullopt;
  if (expr.text == "/") return *a / *b;
  return expr.text == "%" ? std::optional(*a % *b) : std::nullopt;
}

bool holds_choice(const Expr& expr) {
  return expr.is_chosen || std::ranges::any_of(expr.operands, holds_choice);
}

std::optional<std::partial_ordering> compare(const Expr& a, const Expr& b) {
  if (const auto x = arithmetic_in(a), y = arithmetic_in(b); x && y) return *x <=> *y;
  if (const auto x = float_in(a), y = float_in(b); x && y) return *x <=> *y;
  if (a.kind != b.kind || (a.kind != Expr::Bool && a.kind != Expr::Name)) return std::nullopt;
  const bool same = a.kind == Expr::Bool ? a.value == b.value : is_same_name(a, b);
  return same ? std::partial_ordering::equivalent : std::partial_ordering::unordered;
}

Expr chosen(Expr value) {
  value.is_chosen = true;
  value.brackets = 0;
  return value;
}

}  // namespace

void refuse_setting(const Source& source, Span span, std::string_view problem,
                    std::string_view remedy) {
  try {
    fail_at(source, span, problem, remedy);
  } catch (const Error& error) {
    throw SettingError(error, fmt::format("{}; {}", problem, remedy));
  }
}

Expr chosen_bool(bool value, Span span) {
  return chosen(
      {.kind = Expr::Bool, .text = value ? "true" : "false", .span = span, .value = value});
}

Expr chosen_float(float value, Span span) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return chosen(
      {.kind = Expr::Float, .text = text, .span = span, .value = std::bit_cast<uint32_t>(value)});
}

std::optional<float> float_in(const Expr& expr) {
  const auto from_bits = [](int64_t bits) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  };
  if (const auto integer = integer_in(expr)) return static_cast<float>(*integer);
  if (expr.kind == Expr::Float) return from_bits(expr.value);
  if (expr.kind == Expr::Call && expr.text == "from_bits" && expr.operands.size() == 1) {
    const auto bits = integer_in(expr.operands[0]);
    return bits ? std::optional(from_bits(*bits)) : std::nullopt;
  }
  const auto negated = is_negation(expr) ? float_in(expr.operands[0]) : std::nullopt;
  return negated ? std::optional(-*negated) : std::nullopt;
}

Expr OptionCheck::value_of(const Identifier& option, const Expr& usual, const Expr* value) const {
  const std::vector<const Expr*> names = alternatives_in(usual);
  const Expr& fallback = names.empty() ? usual : *names.front();
  const Expr& given = value != nullptr ? *value : fallback;
  const auto require = [&](bool holds, std::string_view wanted) {
    if (holds) return;
    refuse_setting(source, given.span,
                   fmt::format("{} must be {}, not {}", option.text, wanted, unparse(given)),
                   "its default is " + unparse(fallback));
  };
  const auto is_type = [&](const Expr& name) {
    return dtype_named(name.text) || std::ranges::count(types, name.text, &Identifier::text) > 0 ||
           (code_type_named(name.text) != nullptr && !is_function(name));
  };

  const std::optional<int64_t> integer = integer_in(given);
  if (usual.kind == Expr::Bool) {
    require(given.kind == Expr::Bool || integer == 0 || integer == 1, "true or false");
    return chosen_bool(integer.value_or(given.value) != 0, given.span);
  }
  if (integer_in(usual)) {
    require(integer.has_value(), "a whole number");
    return chosen({Expr::Integer, std::to_string(*integer), given.span, {}, *integer});
  }
  if (float_in(usual)) {
    const std::optional<float> number = float_in(given);
    require(number && !std::isnan(*number), "a number");
    return chosen_float(*number, given.span);
  }

  const bool is_name = given.kind == Expr::Name;
  if (names.size() > 1) {
    std::vector<std::string_view> texts;
    texts.reserve(names.size());
    for (const Expr* name : names) texts.push_back(name->text);
    const bool is_own = is_name && is_function(*names.front()) && callee_of(given).library == &own;
    if (is_own) return chosen(given);
    const auto found = std::ranges::find(names, given.text, &Expr::text);
    require(is_name && found != names.end(), fmt::format("one of {}", fmt::join(texts, ", ")));
    return chosen(**found);
  }
  if (names.empty() || !(is_type(usual) || is_function(usual))) {
    fail_at(source, usual.span, "this can't be the default of an option",
            "give a number, true or false, a function, a type, or names to choose from: a | b");
  }
  require(is_name && (is_type(usual) ? is_type(given) : is_function(given)),
          is_type(usual) ? "a dtype" : "a function");
  return chosen(given);
}

std::optional<bool> decide(const Expr& operation) {
  if (operation.kind != Expr::Unary && operation.kind != Expr::Binary) return std::nullopt;
  const std::string& symbol = operation.text;
  const Expr& a = operation.operands.front();
  const Expr& b = operation.operands.back();
  const auto is = [](const Expr& expr, bool value) {
    return expr.kind == Expr::Bool && expr.is_chosen && (expr.value != 0) == value;
  };
  if (symbol == "not")
    return is(a, true) || is(a, false) ? std::optional(is(a, false)) : std::nullopt;
  if (symbol == "and" || symbol == "or") {
    const bool decisive = symbol == "or";
    if (is(a, decisive) || is(b, decisive)) return decisive;
    return is(a, !decisive) && is(b, !decisive) ? std::optional(!decisive) : std::nullopt;
  }
  if (precedence_of(symbol) != Compare) return std::nullopt;
  const std::optional<std::partial_ordering> order = compare(a, b);
  if (!order || !holds_choice(operation)) return std::nullopt;
  if (symbol == "==" || symbol == "!=") return std::is_eq(*order) == (symbol == "==");
  if (a.kind == Expr::Bool || a.kind == Expr::Name) return std::nullopt;
  if (std::is_eq(*order)) return symbol.ends_with('=');
  return symbol.starts_with('<') ? std::is_lt(*order) : std::is_gt(*order);
}

}  // namespace isobit::language
