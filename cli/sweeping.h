// Runs a sweep for check, tune or bench, and shows its progress and its results as they come.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "command.h"
#include "isobit/tuning.h"

namespace isobit::cli {

// Stores a sweep's results, of which there is one for each case.
using Keep = std::function<void(std::span<const Result>)>;

// `options` needs its task and its devices; the options that the commands share are read here.
// `keep` runs once, at the end. If a signal or an error ends the sweep after some case has
// finished, it runs then, perhaps on another thread, and the other cases count as failed.
std::vector<Result> run_and_show(
    const Arguments& arguments, const Workload& workload, SweepOptions options,
    const Keep& keep = [](auto) {});

// A wrong bit outranks a case that couldn't run.
ExitStatus status_of(std::span<const Result> results);

}  // namespace isobit::cli
