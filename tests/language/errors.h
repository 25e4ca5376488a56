// The errors that the front end throws, for tests to look at.
#pragma once

#include <gtest/gtest.h>

#include <string>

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

}  // namespace isobit::testing
