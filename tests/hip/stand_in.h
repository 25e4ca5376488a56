// A libamdhip64 with no GPU behind it. It refuses what HIP refuses, with HIP's errors, moves
// memory, and notes each launch. It runs no kernel.
//
// Its GPUs are a gfx942, a gfx90a and a gfx1100. HIP_STAND_IN_MAJOR sets the ROCm that it claims.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/devices/hip_driver.h"

namespace isobit::runtime::hip {

extern "C" {
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration.
#define ISOBIT_DECLARE(member, symbol, parameters) Result symbol parameters;
ISOBIT_HIP_FUNCTIONS(ISOBIT_DECLARE)
#undef ISOBIT_DECLARE
}

}  // namespace isobit::runtime::hip

namespace isobit::testing {

struct HipLaunch {
  std::string symbol;
  int device = 0;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  std::vector<uint64_t> arguments;  // As many as the code object's descriptor asks for.
};

// The launches that have run since the last call.
std::vector<HipLaunch> take_hip_launches();

// Allocations, streams, events and graphs that are not yet destroyed.
int live_hip_objects();

}  // namespace isobit::testing
