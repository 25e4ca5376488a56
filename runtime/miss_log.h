// Records the calls that no tuning table covers, as a workload that `isobit tune` takes.
#pragma once

#include "language/definition.h"
#include "runtime/kernel_state.h"

namespace isobit::runtime {

// Appends a line to the file that ISOBIT_MISS_LOG names, if it is set. A failure is a warning.
void log_miss(const language::Definition& kernel, const Binding& binding);

}  // namespace isobit::runtime
