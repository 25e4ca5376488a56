// Checks, tunes or benchmarks one subject.
#pragma once

#include "tuner/search/trials.h"

namespace isobit::tuner {

Result perform(Task task, const Subject& subject, const TaskOptions& options, Workbench& workbench,
               const Monitor& monitor = {});

}  // namespace isobit::tuner
