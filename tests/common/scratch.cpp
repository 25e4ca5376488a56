#include "tests/common/scratch.h"

#include <cstdlib>
#include <stdexcept>

namespace isobit::testing {
namespace {

void assign(const std::string& name, const std::optional<std::string>& value) {
  if (value) {
    setenv(name.c_str(), value->c_str(), 1);
  } else {
    unsetenv(name.c_str());
  }
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "isobit-test-XXXXXX";
  if (!mkdtemp(pattern.data())) throw std::runtime_error("can't create " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

ScopedVariable::ScopedVariable(std::string name, const std::optional<std::string>& value)
    : name_(std::move(name)) {
  if (const char* old = std::getenv(name_.c_str())) old_ = old;
  assign(name_, value);
}

ScopedVariable::~ScopedVariable() { assign(name_, old_); }

}  // namespace isobit::testing
