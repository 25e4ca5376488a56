// The choices that a schedule makes for a Map stage. Each store takes them as upper bounds.
#pragma once

#include <optional>

#include "codegen/schedule.h"
#include "support/target.h"

namespace isobit::codegen::map {

inline constexpr std::string_view kRouteName = "map";

inline constexpr int kMostFused = 15;

struct Knobs {
  int vector = 16;  // Bytes that a thread stores at once.
  int unroll = 1;   // Vectors that a thread has in flight.
  // Scatters find their winners with a table and two more launches, not by scanning the indices.
  // Schedules call it `claim`.
  int winner_table = 0;
  // The launch does this many of the following stages too. Then `group` threads share a slice, and
  // a store with reductions may spread a slice's rows over `unroll` turns. See fusion.h.
  int fuse = 0;
  // The rest are for GPUs.
  int threads = 128;
  int group = 32;   // Threads that share a row. The block has threads / group rows.
  int realign = 0;  // Misaligned rows use 16-byte accesses too, and shift in registers.
  int stream = 0;   // Caches drop the vectors first.
  int spread = 0;   // Each element with a reduction is a row, so that threads share its terms.

  friend bool operator==(const Knobs&, const Knobs&) = default;
};

// Nothing if a knob is unknown or out of range.
std::optional<Knobs> read_knobs(const StageSchedule& schedule, const Target& target);
StageSchedule to_schedule(const Knobs& knobs, const Target& target);

}  // namespace isobit::codegen::map
