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

// What a driver would encode for a TensorMap, innermost axis first.
struct EmulatedTensorMap {
  const char* base;
  int64_t element_bytes;
  int64_t rank;
  int64_t extents[5];
  int64_t strides[5];  // In bytes.
  int64_t box[5];
};

}  // namespace isobit::codegen
