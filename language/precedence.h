// How tightly each operator binds, for reading expressions and for printing them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace isobit::language {

// From the loosest to the tightest, as in Python.
enum Precedence : uint8_t {
  Or,
  And,
  Not,
  Compare,
  BitOr,
  BitXor,
  BitAnd,
  Shift,
  Sum,
  Product,
  Sign
};

inline constexpr std::pair<std::string_view, Precedence> kBinaryOperators[] = {
    {"or", Or},      {"and", And},    {"<", Compare},  {"<=", Compare}, {">", Compare},
    {">=", Compare}, {"==", Compare}, {"!=", Compare}, {"|", BitOr},    {"^", BitXor},
    {"&", BitAnd},   {"<<", Shift},   {">>", Shift},   {"+", Sum},      {"-", Sum},
    {"*", Product},  {"/", Product},  {"%", Product}};

// Nothing unless it is a binary operator.
constexpr std::optional<Precedence> precedence_of(std::string_view symbol) {
  for (const auto& [text, precedence] : kBinaryOperators) {
    if (symbol == text) return precedence;
  }
  return std::nullopt;
}

}  // namespace isobit::language
