// with_options() and with_constant(). Each appends a variant's declaration to the caller's text.
#include "runtime/api/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "isobit/constants.h"
#include "language/definition.h"
#include "language/lexer.h"
#include "language/options.h"
#include "language/parser.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"

namespace isobit {
namespace {

using language::Token;

// The kind of the one token that is all of `text`, or End.
Token::Kind kind_of(std::string_view text) {
  const language::Source source{"", std::string(text)};
  try {
    const Token token = language::tokenize(source).front();
    return token.text == text ? token.kind : Token::End;
  } catch (const Error&) {
    return Token::End;
  }
}

std::string checked_name(const std::string& name) {
  if (kind_of(name) != Token::Name) fail(ErrorKind::Argument, "'{}' is not a name", name);
  return name;
}

// A value can't be more than one literal or name, so nothing in it is read as other kernel text.
struct ValueText {
  std::string_view option;

  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(int64_t value) const { return (*this)(std::to_string(value)); }

  std::string operator()(double value) const {
    const auto rounded = static_cast<float>(value);
    if (std::isnan(value) || std::isinf(rounded) != std::isinf(value)) {
      fail(ErrorKind::Argument, "{} must be a number that fits f32, not {}", option, value);
    }
    return language::chosen_float(rounded, {}).text;
  }

  std::string operator()(const std::string& word) const {
    const Token::Kind kind = kind_of(std::string_view(word).substr(word.starts_with('-') ? 1 : 0));
    if (kind == Token::Integer || kind == Token::Float || kind_of(word) == Token::Name ||
        word == "true" || word == "false") {
      return word;
    }
    fail(ErrorKind::Argument, "{} must be a number, a name, true or false, not '{}'", option, word);
  }

  std::string operator()(const std::vector<std::string>& names) const {
    std::ranges::for_each(names, checked_name);
    return fmt::format("[{}]", fmt::join(names, ", "));
  }
};

std::string only_kernel(const language::Source& source, std::string_view purpose) {
  std::set<std::string> names;
  for (const auto& kernel : language::parse_file(source).kernels) names.insert(kernel.name.text);
  if (names.size() == 1) return *names.begin();
  fail(ErrorKind::Argument, "{} needs a text with one kernel, not {}", purpose, names.size());
}

std::string with_settings(language::Source source, const std::string& kernel,
                          std::string_view settings) {
  // After a blank line, no comment of the source becomes the variant's summary.
  source.text += fmt::format("\n\nkernel {0} = {0}({1})\n", checked_name(kernel), settings);
  try {
    language::parse(source);
  } catch (const language::SettingError& error) {
    fail(ErrorKind::Argument, "{}", error.brief);
  }
  return std::move(source.text);
}

}  // namespace

std::string with_options(std::string_view source, const Options& options, std::string_view name) {
  const IeeeArithmetic ieee;
  const language::Source file = language::normalized({"<source>", std::string(source)});
  if (options.empty()) return file.text;
  std::vector<std::string> settings;
  for (const auto& [option, value] : options) {
    settings.push_back(checked_name(option) + " = " + std::visit(ValueText{option}, value));
  }
  const std::string kernel = name.empty() ? only_kernel(file, "an option") : std::string(name);
  return with_settings(file, kernel, fmt::to_string(fmt::join(settings, ", ")));
}

std::string with_constant(std::string_view source, std::string_view input, float value) {
  const IeeeArithmetic ieee;
  const language::Source file = language::normalized({"<source>", std::string(source)});
  const std::string kernel = only_kernel(file, "a constant");
  const auto is_it = [&](const Parameter& each) {
    return each.name == input && each.role == Role::Input;
  };
  const std::vector<language::Definition> kernels = language::parse(file);
  if (std::ranges::none_of(kernels.front().signature.parameters, is_it)) {
    fail(ErrorKind::Argument, "{}: it has no input '{}'", kernel, input);
  }
  return with_settings(file, kernel,
                       fmt::format("{} = from_bits({:#x})", input, std::bit_cast<uint32_t>(value)));
}

Options runtime::joined(Options fields, const Options& more) {
  for (const auto& option : more) {
    if (fields.insert(option).second) continue;
    fail(ErrorKind::Argument, "{} follows from the other arguments, and can't be set by name",
         option.first);
  }
  return fields;
}

}  // namespace isobit
