#include "support/log.h"

#include <array>
#include <cstdio>
#include <mutex>
#include <set>

#include "support/environment.h"
#include "support/per_process.h"
#include "support/text.h"

namespace isobit {
namespace {

constexpr std::array<std::string_view, 4> kLevelNames{"off", "warn", "info", "debug"};

struct Warned {
  std::mutex mutex;
  std::set<std::string> topics;
};

bool is_first_warning(std::string_view topic) {
  Warned& warned = per_process<Warned>();
  const std::lock_guard lock(warned.mutex);
  return warned.topics.emplace(topic).second;
}

LogLevel chosen_level() {
  const std::string word = lowercase(trim(text_variable("ISOBIT_LOG").value_or("warn")));
  for (size_t level = 0; level < kLevelNames.size(); ++level) {
    if (word.starts_with(kLevelNames[level]) || parse_integer(word) == level) {
      return static_cast<LogLevel>(level);
    }
  }
  if (is_first_warning("ISOBIT_LOG")) {
    write_log(LogLevel::Warn,
              fmt::format("ISOBIT_LOG is '{}'; use off, warn, info or debug", word));
  }
  return LogLevel::Warn;
}

}  // namespace

bool is_logged(LogLevel level) { return level <= chosen_level(); }

void write_log(LogLevel level, std::string_view message) {
  // One write, so that the lines of different threads don't mix.
  const std::string line =
      fmt::format("isobit: {}{}\n", level == LogLevel::Warn ? "warning: " : "", message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void warn_once(std::string_view topic, std::string_view message) {
  if (is_logged(LogLevel::Warn) && is_first_warning(topic)) write_log(LogLevel::Warn, message);
}

}  // namespace isobit
