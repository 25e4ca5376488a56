// The least time that a call can take: its bytes at the device's bandwidth, or its products at the
// matrix units' peak.
#pragma once

#include <span>

#include "tuner/checking/fixture.h"

namespace isobit::tuner {

struct Demand {
  double bytes = 0;
  double matrix_flops = 0;
};

// What a call must move and multiply. Of a tensor that is reached through loaded indices, only the
// positions that they name count. `values` has the inputs, by parameter.
Demand demand_of(const Fixture& fixture, std::span<const HostTensor* const> values);

// Where a target's matrix peak isn't known, the bytes alone decide.
double floor_microseconds(Demand demand, const Target& target, double bytes_per_microsecond);

}  // namespace isobit::tuner
