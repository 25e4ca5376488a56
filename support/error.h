// Shorthands for throwing an Error with a formatted message.
#pragma once

#include <fmt/core.h>

#include "isobit/error.h"

namespace isobit {

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::vformat(format, fmt::make_format_args(args...)));
}

[[noreturn]] void internal_error(const char* what, const char* file, int line);

}  // namespace isobit

// For isobit's own invariants. A user's mistake gets fail() and a remedy instead.
#define ISOBIT_ASSERT(condition) \
  ((condition) ? void() : ::isobit::internal_error(#condition, __FILE_NAME__, __LINE__))
#define ISOBIT_UNREACHABLE() ::isobit::internal_error("unreachable code", __FILE_NAME__, __LINE__)
