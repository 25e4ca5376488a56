#include "command.h"

#include <charconv>
#include <cmath>

#include "support/error.h"
#include "support/text.h"

namespace isobit::cli {

const std::vector<std::string>& Arguments::list(const std::string& name) const {
  static const std::vector<std::string> none;
  const auto found = values_.find(name);
  return found == values_.end() ? none : found->second;
}

std::string Arguments::text(const std::string& name) const {
  return has(name) ? list(name).back() : "";
}

std::optional<int64_t> Arguments::count(const std::string& name) const {
  if (!has(name)) return std::nullopt;
  const auto value = parse_integer(trim(text(name)));
  if (!value || *value < 1) {
    fail(ErrorKind::Argument, "{} is '{}'; it must be a whole number from 1 up", name, text(name));
  }
  return value;
}

std::optional<double> Arguments::seconds(const std::string& name) const {
  if (!has(name)) return std::nullopt;
  static const std::map<std::string_view, double> units{
      {"", 1}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}};
  const std::string given = lowercase(trim(text(name)));
  double value = 0;
  const char* end = std::from_chars(given.data(), given.data() + given.size(), value).ptr;
  const auto unit = units.find(trim(end));
  if (unit == units.end() || !std::isfinite(value) || value <= 0) {
    fail(ErrorKind::Argument, "{} is '{}'; write a time such as 90, 90s, 5m or 2h", name, given);
  }
  return value * unit->second;
}

std::map<std::string, Command>& commands() {
  static std::map<std::string, Command> all;
  return all;
}

}  // namespace isobit::cli
