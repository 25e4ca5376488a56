#include "python.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "support/environment.h"
#include "support/error.h"

namespace isobit::cli {
namespace {

constexpr int kEnvironmentStatus = 3;

// The working directory, which may be a downloaded model's, is taken off the import path.
constexpr const char* kScript = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
try:
    from isobit._commands import main
except ImportError as error:
    print(f"isobit: this command needs isobit's Python package, which {sys.executable} can't "
          f"import ({error}); install it, or set ISOBIT_PYTHON", file=sys.stderr)
    sys.exit(3)
sys.exit(main())
)";

std::string interpreter() {
  if (const auto named = text_variable("ISOBIT_PYTHON")) return *named;
  std::array<char, PATH_MAX> path{};
  if (readlink("/proc/self/exe", path.data(), path.size() - 1) > 0) {
    std::string beside(path.data());
    beside.replace(beside.rfind('/'), std::string::npos, "/../.venv/bin/python");
    if (access(beside.c_str(), X_OK) == 0) return beside;
  }
  return "python3";
}

}  // namespace

void continue_in_python(const std::vector<std::string>& words) {
  const std::string python = interpreter();
  std::vector<const char*> argv{python.c_str(), "-c", kScript};
  for (const std::string& word : words) argv.push_back(word.c_str());
  argv.push_back(nullptr);
  std::fflush(stdout);
  execvp(python.c_str(), const_cast<char* const*>(argv.data()));
  fail(ErrorKind::Environment, "this command needs Python, but {} can't be run: {}", python,
       std::strerror(errno));
}

std::string ask_python(const std::vector<std::string>& words) {
  std::fflush(stdout);
  std::array<int, 2> ends{};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) fail(ErrorKind::Environment, "Python can't be started: {}", std::strerror(errno));
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    try {
      continue_in_python(words);
    } catch (const Error& error) {
      fmt::print(stderr, "isobit: {}\n", error.what());
      _exit(kEnvironmentStatus);
    }
  }
  close(ends[1]);
  std::string answer;
  std::array<char, PATH_MAX> piece{};
  for (ssize_t count = 0; (count = read(ends[0], piece.data(), piece.size())) > 0;) {
    answer.append(piece.data(), count);
  }
  close(ends[0]);
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0) {
    std::exit(WIFEXITED(status) && status != 0 ? WEXITSTATUS(status) : kEnvironmentStatus);
  }
  return answer;
}

}  // namespace isobit::cli
