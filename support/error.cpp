#include "support/error.h"

namespace isobit {

Error::Error(ErrorKind kind, const std::string& message)
    : std::runtime_error(message), kind_(kind) {}

Error::~Error() = default;

void internal_error(const char* what, const char* file, int line) {
  fail(ErrorKind::Internal, "internal error at {}:{}: {}; please report it with the kernel's text",
       file, line, what);
}

}  // namespace isobit
