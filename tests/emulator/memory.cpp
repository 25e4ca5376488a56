#include "tests/emulator/memory.h"

#include <sys/mman.h>

#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::emulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kGuard = 256 * kPage;  // Wide enough for an access that is whole rows too far.

}  // namespace

void poison(std::span<std::byte> bytes) {
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::byte(i % 2 == 0 ? 0xef : 0x7f);
}

GuardedMemory::GuardedMemory(size_t bytes, size_t alignment) {
  const size_t used = round_up(bytes, alignment);
  const size_t open = round_up(used, kPage);
  const size_t size = open + 2 * kGuard;
  void* pages = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages != MAP_FAILED) mapping_ = {static_cast<std::byte*>(pages), Unmap{size}};
  if (!mapping_ || mprotect(mapping_.get() + kGuard, open, PROT_READ | PROT_WRITE) != 0) {
    fail(ErrorKind::OutOfMemory, "the emulator can't allocate {} bytes", bytes);
  }
  bytes_ = {mapping_.get() + kGuard + open - used, used};
}

void GuardedMemory::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

}  // namespace isobit::emulator
