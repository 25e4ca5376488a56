#include "tests/common/forked.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <utility>

#include "isobit/system.h"
#include "support/error.h"

namespace isobit::testing {
namespace {

// A child that hangs must not hang the suite.
constexpr unsigned kTimeoutSeconds = 120;

}  // namespace

Forked::Forked(const std::function<void()>& body) {
  std::fflush(nullptr);
  child_ = fork();
  ISOBIT_ASSERT(child_ >= 0);
  if (child_ > 0) return;
  alarm(kTimeoutSeconds);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "the child threw: " << error.what();
  }
  std::fflush(nullptr);
  _exit(::testing::Test::HasFailure());
}

Forked::~Forked() {
  if (child_ == 0) return;
  kill(child_, SIGKILL);
  passes();
}

bool Forked::passes() {
  int status = -1;
  waitpid(std::exchange(child_, 0), &status, 0);
  return status == 0;
}

int64_t counter(std::string_view name) {
  for (const Counter& each : stats()) {
    if (each.name == name) return each.value;
  }
  ISOBIT_UNREACHABLE();
}

}  // namespace isobit::testing
