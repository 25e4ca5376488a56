// Runs a task on every case of a workload, here or in worker processes.
#pragma once

#include "isobit/tuning.h"
#include "runtime/devices/device.h"

namespace isobit::tuner {

using DeviceOpener = std::function<runtime::Device&(DeviceId)>;

// isobit::run_sweep(), on the devices that `open` gives.
std::vector<Result> sweep(const Workload& workload, const SweepOptions& options,
                          const DeviceOpener& open);

}  // namespace isobit::tuner
