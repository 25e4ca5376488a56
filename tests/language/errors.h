// The errors that the front end throws, for tests to look at.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "isobit/error.h"
#include "tests/common/host_tensors.h"

namespace isobit::testing {

// The message of the error that `action` throws, which must be of this kind. Empty if there is
// none.
template <typename Action>
std::string error_from(ErrorKind kind, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  return "";
}

inline std::string compile_error(const std::string& text, const Bindings& bindings = {}) {
  return error_from(ErrorKind::Compile, [&] { program_from(text, bindings); });
}

struct Diagnostic {
  std::string text;
  std::string_view problem;
  std::string_view remedy;
};

inline std::string repeat(std::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

// `line` for {0} = 1 to `count`, with {1} one less.
inline std::string numbered(std::string_view line, int count) {
  std::string result;
  for (int i = 1; i <= count; ++i) result += fmt::format(fmt::runtime(line), i, i - 1) + "\n";
  return result;
}

inline void expect_all(const std::vector<Diagnostic>& diagnostics) {
  for (const auto& [text, problem, remedy] : diagnostics) {
    const std::string error = compile_error(text);
    const size_t first_line = error.find('\n');
    EXPECT_THAT(error.substr(0, first_line), ::testing::HasSubstr(problem)) << text.substr(0, 400);
    EXPECT_THAT(error.substr(error.rfind('\n') + 1), ::testing::HasSubstr(remedy)) << error;
  }
}

}  // namespace isobit::testing
