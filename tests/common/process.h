// Runs another program from a test.
#pragma once

#include <string>
#include <vector>

namespace isobit::testing {

struct ProcessResult {
  int status = 0;      // 128 + the signal, if one killed it.
  std::string output;  // Both streams.
};

// The first word is a path, or a name on PATH.
ProcessResult run_process(const std::vector<std::string>& words);

}  // namespace isobit::testing
