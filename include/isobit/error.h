// The one exception type that isobit throws.
#pragma once

#include <stdexcept>
#include <string>

namespace isobit {

enum class ErrorKind {
  Compile,      // Wrong kernel text, or a construct that the target can't lower.
  Argument,     // A wrong tensor, binding, option or file.
  Environment,  // A missing or failing driver, compiler, device or disk.
  OutOfMemory,
  Internal,  // A fault in isobit.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message);
  ~Error() override;

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace isobit
