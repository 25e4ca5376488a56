#include "models/value.h"

#include <charconv>

#include "support/error.h"
#include "support/json.h"
#include "support/text.h"

namespace isobit::models {
namespace {

constexpr int64_t kMaxSize = 1 << 24;

std::string text_of(const Value& value) {
  return value.json->is_string() ? value.word() : json_text(*value.json);
}

}  // namespace

Value Value::operator[](std::string_view member) const {
  if (!json) return {nullptr, member, origin};
  const auto found = json->find(member);
  return {found == json->end() || found->is_null() ? nullptr : &*found, member, origin};
}

std::optional<int64_t> Value::size() const {
  if (!json) return std::nullopt;
  const auto number = json_integer(*json);
  if (!number || *number < 0 || *number > kMaxSize) refuse("a whole number up to 2^24");
  return number;
}

std::optional<float> Value::factor() const {
  if (!json) return std::nullopt;
  const std::string text = text_of(*this);
  double number = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  if (*end != '\0' || !(number >= 0 && number < 1e30)) refuse("a positive number");
  return static_cast<float>(number);
}

bool Value::flag() const {
  if (!json) return false;
  const std::string text = text_of(*this);
  if (text == "true" || json_integer(*json) == 1) return true;
  if (text != "false" && json_integer(*json) != 0) refuse("true or false");
  return false;
}

std::string Value::word() const {
  if (!json) return {};
  if (!json->is_string()) refuse("a string");
  return lowercase(trim(json->get_ref<const std::string&>()));
}

void Value::refuse(std::string_view wanted) const {
  fail(ErrorKind::Argument, "{}: {} is {}, not {}", origin, key,
       json ? json_excerpt(*json) : "missing", wanted);
}

}  // namespace isobit::models
