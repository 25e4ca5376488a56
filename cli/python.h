// Hands a command to the Python package, for work that belongs with Python's libraries.
#pragma once

#include <string>
#include <vector>

namespace isobit::cli {

// Replaces this process with isobit._commands, run on these words. The interpreter is
// ISOBIT_PYTHON, else the checkout's .venv beside the build folder, else python3 on the PATH.
[[noreturn]] void continue_in_python(const std::vector<std::string>& words);

// Runs such a command in a child, and returns what it printed. If it fails, it has said why, and
// this process exits with its status.
std::string ask_python(const std::vector<std::string>& words);

}  // namespace isobit::cli
