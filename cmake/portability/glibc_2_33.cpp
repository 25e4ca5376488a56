// What glibc gained after 2.28 and up to 2.33, and LLVM's archives or the C++ headers use.

#include <malloc.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" {

// False is always safe: shared pointers then count atomically.
char __libc_single_threaded = 0;  // NOLINT(bugprone-reserved-identifier)

pid_t gettid() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }

// LLVM's timers read this one field.
struct mallinfo2 mallinfo2() noexcept {
  return {.uordblks = static_cast<unsigned>(mallinfo().uordblks)};
}
}
