// A GPU for machines without one. It runs the code of an emulated target with a fiber for each
// thread, and takes every liberty that the hardware may: threads and blocks run in a seeded random
// order, memory starts as poison, and asynchronous work ends as late as is legal.
//
// A broken hardware rule or a deadlock makes launch() throw ErrorKind::Environment. Each allocation
// ends at a guard page, but for rounding to 256 bytes, so a stray access kills the test.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "runtime/devices/device.h"

namespace isobit::testing {

// `target` is a GPU's name, such as "sm_90a". Few processors make persistent blocks take several
// tiles each. The device's memory is the process's own, so a test may read and write it directly.
// `rounds_as` makes a GPU whose matrix unit is not the one that its target claims.
std::unique_ptr<runtime::Device> emulated_device(
    std::string_view target, int processors = 4, uint64_t seed = 1,
    std::optional<MatrixUnit> rounds_as = std::nullopt);

}  // namespace isobit::testing
