// Memory that shows misuse: pages between two guards, and a pattern that spoils any result.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace isobit::emulator {

// Fills with a NaN of every float format, which is also a huge integer and a wild pointer.
void poison(std::span<std::byte> bytes);

// Pages that take no memory until they are touched.
class GuardedMemory {
 public:
  // `bytes` is rounded up to the alignment, and then ends where the upper guard begins.
  GuardedMemory(size_t bytes, size_t alignment);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* pages) const;
  };

  std::unique_ptr<std::byte, Unmap> mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace isobit::emulator
