#include "support/environment.h"

#include <cstdlib>

#include "support/error.h"
#include "support/text.h"

namespace isobit {

std::optional<std::string> text_variable(const char* name) {
  const char* value = std::getenv(name);
  if (!value || !*value) return std::nullopt;
  return value;
}

std::optional<int64_t> integer_variable(const char* name) {
  const auto text = text_variable(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer(trim(*text));
  if (!value) fail(ErrorKind::Argument, "{} is '{}'; set it to a whole number", name, *text);
  return value;
}

bool flag_variable(const char* name, bool otherwise) {
  const auto text = text_variable(name);
  if (!text) return otherwise;
  const std::string word = lowercase(trim(*text));
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  fail(ErrorKind::Argument, "{} is '{}'; set it to 1 or 0", name, *text);
}

}  // namespace isobit
