// Records what a process runs, as a workload that `isobit tune` and `isobit bundle` take.
#pragma once

#include "language/definition.h"
#include "runtime/calls/kernel_state.h"

namespace isobit::runtime {

// Appends a line to the file that an environment variable names, if it is set. A failure is only a
// warning.
void log_call(const char* variable, const language::Definition& kernel, const Binding& binding);

}  // namespace isobit::runtime
