// isobit check: compares kernels with the reference, bit for bit.

#include "selection.h"
#include "support/error.h"
#include "sweeping.h"

namespace isobit::cli {
namespace {

ExitStatus run_check(const Arguments& arguments) {
  if (arguments.has("--all-schedules") && arguments.has("--schedule")) {
    fail(ErrorKind::Argument, "give --schedule or --all-schedules, and not both");
  }
  const SweepOptions options{.task = Task::Check,
                             .each = {.exhaustive = arguments.has("--all-schedules")},
                             .devices = chosen_devices(arguments, /*all_alike=*/true)};
  const Workload workload =
      select_cases(arguments, named_workload(arguments, options.devices.front().kind));
  return status_of(run_and_show(arguments, workload, options));
}

const Registration kCheck({"check", "Run kernels and compare every bit with the reference",
                           sweep_options({{"--all-schedules", "",
                                           "Run every candidate of every stage"},
                                          schedule_option()}),
                           run_check});

}  // namespace
}  // namespace isobit::cli
