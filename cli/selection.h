// What check, tune and bench are to run, and where, as the command line says it.
#pragma once

#include <vector>

#include "command.h"
#include "isobit/tuning.h"

namespace isobit::cli {

Option schedule_option();

// The options that name cases, followed by `own`.
std::vector<Option> input_options(const std::vector<Option>& own);

// Those, and the others that all three commands take, followed by `own`.
std::vector<Option> sweep_options(const std::vector<Option>& own);

// Found in a way that leaves this process able to fork its workers.
std::vector<DeviceDescription> present_devices(const Arguments& arguments);

// Those of --device; or else the best device and, if `all_alike`, the others of its SKU.
std::vector<DeviceId> chosen_devices(const Arguments& arguments, bool all_alike);

// The cases of all the models, kernels and workloads, each once. The kernels that pack a model's
// weights run once, so they are worth bundling but not tuning.
Workload named_workload(const Arguments& arguments, DeviceKind device, bool lists_packing = false);

// Those of the cases that --filter and --shard keep, under --routing.
Workload select_cases(const Arguments& arguments, Workload workload);

}  // namespace isobit::cli
