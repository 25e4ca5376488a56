// LLVM names its temporary files with arc4random(), which glibc has only from 2.36 on.

#include <unistd.h>

#include <cstdint>
#include <ctime>
#include <tuple>

extern "C" uint32_t arc4random() noexcept {
  // A sandbox may refuse the call. The names need only differ, and LLVM tries again if they don't.
  uint32_t value = std::clock();
  std::ignore = getentropy(&value, sizeof value);
  return value;
}
