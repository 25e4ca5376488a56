// Tells a matrix unit that rounds otherwise than its model from a fault in the compiler.
#pragma once

#include "isobit/selftest.h"
#include "runtime/devices/device.h"

namespace isobit::tuner {

UnitProbe probe_unit(runtime::Device& device);

// For when a `dot` has given wrong bits. Throws ErrorKind::Environment if the unit is to blame.
void require_modelled_unit(runtime::Device& device);

}  // namespace isobit::tuner
