// Messages on standard error. ISOBIT_LOG is off, warn (the default), info or debug, or 0 to 3.
#pragma once

#include <fmt/core.h>

#include <string_view>

namespace isobit {

enum class LogLevel { Off, Warn, Info, Debug };

bool is_logged(LogLevel level);
void write_log(LogLevel level, std::string_view message);

template <typename... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (is_logged(level)) write_log(level, fmt::vformat(format, fmt::make_format_args(args...)));
}

// Warns, unless this process has already warned about `topic`.
void warn_once(std::string_view topic, std::string_view message);

}  // namespace isobit
