// The rules of the copy engine (TMA) that others share.
#pragma once

#include <cstddef>

#include "codegen/executable.h"

namespace isobit::emulator {

// The 128-byte swizzle, which works on addresses: bits 7 to 9 flip bits 4 to 6.
constexpr size_t swizzle_128(size_t address) { return address ^ (address >> 7 & 7) << 4; }

// Throws ErrorKind::Environment where cuTensorMapEncodeTiled would refuse.
void check_tensor_map(const codegen::ResolvedTensorMap& map);

}  // namespace isobit::emulator
