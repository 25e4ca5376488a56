// A rough model of how long a store takes under a tiling. It only has to rank schedules.
#pragma once

#include "codegen/map/launch.h"

namespace isobit::codegen::map {

// In microseconds. The layouts are those of all the program's tensors.
double estimate_time(std::span<const Part> parts, std::span<const Layout> layouts,
                     const Target& target, const Knobs& knobs, std::span<const int64_t> dyn);

}  // namespace isobit::codegen::map
