// The values of a kernel's options: which ones an option takes, and the conditions that they
// decide.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "isobit/error.h"
#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

// A wrong setting. A host that wrote the variant for its caller reports `brief`, which has no
// caret.
struct SettingError : Error {
  SettingError(const Error& error, std::string text) : Error(error), brief(std::move(text)) {}

  std::string brief;
};

[[noreturn]] void refuse_setting(const Source& source, Span span, std::string_view problem,
                                 std::string_view remedy);

// Literals that count as chosen by an option.
Expr chosen_bool(bool value, Span span);
Expr chosen_float(float value, Span span);

// The value of a number, a negated one, or from_bits() of one.
std::optional<float> float_in(const Expr& expr);

// The value of an option whose default is `usual`, when it is set to `value`. The names in both
// have their homes. `types` are the kernel's generics, and `own` the library of `source`.
struct OptionCheck {
  const Source& source;
  const Library& own;
  std::span<const Identifier> types;

  Expr value_of(const Identifier& option, const Expr& usual, const Expr* value) const;
};

// The result of a `not`, an `and`, an `or` or a comparison, if options alone decide it.
std::optional<bool> decide(const Expr& operation);

}  // namespace isobit::language
