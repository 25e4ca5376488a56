// Parts of a test that run in a forked child, and what a process counts.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string_view>

namespace isobit::testing {

class Forked {
 public:
  // The body may use EXPECT and ASSERT.
  explicit Forked(const std::function<void()>& body);
  Forked(const Forked&) = delete;
  // Kills a child that hasn't been waited for.
  ~Forked();

  // Waits, and tells whether the body ended with no failure.
  bool passes();

 private:
  pid_t child_;
};

// One of isobit::stats().
int64_t counter(std::string_view name);

}  // namespace isobit::testing
