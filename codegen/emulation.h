// How code compiled for an emulated GPU target talks to the emulator, which the tests provide.
// The MLIR route yields a HostObject for such a target, and the template route an EmulatedSource.
#pragma once

#include <cstdint>

namespace isobit::codegen {

// One GPU thread. Every field is 64 bits wide.
struct EmulatedThread {
  int64_t thread;
  int64_t block;
  int64_t blocks;
  void* shared;  // The block's shared memory: at least 48 KiB, and the step's shared_bytes.
  void (*barrier)(const EmulatedThread* self);
  // The `value` of lane (own lane ^ mask). All the lanes of the wave must call it.
  uint32_t (*shuffle_xor)(const EmulatedThread* self, uint32_t value, uint32_t mask);
};

using EmulatedFunction = void (*)(const uint64_t* arguments, const EmulatedThread* self);

}  // namespace isobit::codegen
