// Expecting an isobit::Error.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "isobit/error.h"

namespace isobit::testing {

// For EXPECT_THAT on a function: it throws that kind of error, whose message holds `words`.
inline auto fails_with(ErrorKind kind, const std::string& words) {
  using ::testing::Property;
  return ::testing::Throws<Error>(::testing::AllOf(
      Property(&Error::kind, kind), Property(&Error::what, ::testing::HasSubstr(words))));
}

}  // namespace isobit::testing
