// Counts what one thread does for a store under a tiling. cost.h turns that into a time.
#pragma once

#include "codegen/map/cost.h"

namespace isobit::codegen::map {

struct Effort {
  double operations = 0;      // Nodes of the IR, once for each lane that computes them.
  double bytes = 0;           // That memory moves for the thread, used or not.
  double held_bytes = 0;      // Of the loads that it has in flight together, each in registers.
  double kept_registers = 0;  // For terms that several passes of a row share.
  double waiting_cycles = 0;  // For loads, shuffles and barriers.

  // Work adds up, but turns share their registers and may overlap their waits.
  void add_work(const Effort& other, double times) {
    operations += times * other.operations;
    bytes += times * other.bytes;
  }
};

// Cycles from the start of each to its end, on an H100.
inline constexpr double kLoadCycles = 310;
inline constexpr double kLocalLoadCycles = 30;
inline constexpr double kBarrierCycles = 20;
inline constexpr double kShuffleCycles = 8;

// For one item of the part, or on a GPU for one thread's share of it. `fusion` may be null.
Effort count_effort(const Part& part, const Setting& setting, const Fusion* fusion);

}  // namespace isobit::codegen::map
