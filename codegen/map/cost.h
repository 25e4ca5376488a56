// A rough model of how long a launch takes under a tiling. It only has to rank schedules.
#pragma once

#include "codegen/map/launch.h"

namespace isobit::codegen::map {

struct Setting {
  std::span<const Layout> layouts;  // Of all the program's tensors.
  const Target& target;
  const Knobs& knobs;
  std::span<const int64_t> dyn;
};

// Of one launch, in microseconds.
double estimate_time(std::span<const Part> parts, const Setting& setting);
double estimate_fused_time(std::span<const Part> parts, const Fusion& fusion,
                           const Slicing& slicing, const Setting& setting);

}  // namespace isobit::codegen::map
