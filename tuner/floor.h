// The least time that a call can take: its bytes at the device's bandwidth, or its products at the
// matrix units' peak.
#pragma once

#include <span>

#include "tuner/fixture.h"

namespace isobit::tuner {

// The bytes that a call must move. Of a tensor that is reached through loaded indices, only the
// positions that they name count. `values` has the inputs, by parameter.
double bytes_touched(const Fixture& fixture, std::span<const HostTensor* const> values);

// For 16-bit operands. 0 where it isn't known.
double matrix_flops_per_microsecond(const Target& target);

}  // namespace isobit::tuner
