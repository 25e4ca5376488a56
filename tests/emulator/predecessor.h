// What a launch wrote, so that the next one can begin as if it had not run yet. A step that reads
// too early under programmatic dependent launch then sees stale memory, as it could on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "support/function_ref.h"

namespace isobit::emulator {

class Predecessor {
 public:
  Predecessor() = default;
  // Runs `launch`, and notes how it changes the allocations, which hold whole 8-byte words.
  Predecessor(std::span<const std::span<std::byte>> allocations, FunctionRef<void()> launch);

  // For a launch that lets the next one begin while the one before it still runs.
  void include(const Predecessor& earlier);

  // Takes back the changes that nothing has overwritten since, until the next finish().
  void rewind();
  void finish();

 private:
  struct Change {
    uint64_t* word;
    uint64_t before;
    uint64_t after;
  };

  std::vector<Change> changes_;
  bool rewound_ = false;
};

}  // namespace isobit::emulator
