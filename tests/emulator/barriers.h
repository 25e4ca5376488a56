// mbarriers, for the instructions that signal one later or in another block.
#pragma once

#include "tests/emulator/state.h"

namespace isobit::emulator {

// Of a barrier in the running block's shared memory.
size_t barrier_offset(const void* barrier);

// Counts arrivals, and changes the bytes that the phase waits for.
void signal(Block& block, size_t offset, int arrivals, int bytes);

}  // namespace isobit::emulator
