#include "tests/common/process.h"

#include <sys/wait.h>

#include <array>
#include <cstdio>

#include "support/error.h"

namespace isobit::testing {

ProcessResult run_process(const std::vector<std::string>& words) {
  std::string command = "exec 2>&1";
  for (const std::string& word : words) {
    command += " '";
    for (const char c : word) command += c == '\'' ? std::string("'\\''") : std::string(1, c);
    command += "'";
  }
  // NOLINTNEXTLINE(bugprone-command-processor): every word is quoted.
  std::FILE* pipe = popen(command.c_str(), "re");
  if (!pipe) fail(ErrorKind::Environment, "can't start {}", words.front());
  ProcessResult result;
  std::array<char, 4096> chunk{};
  while (std::fgets(chunk.data(), chunk.size(), pipe)) result.output += chunk.data();
  const int status = pclose(pipe);
  result.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return result;
}

}  // namespace isobit::testing
