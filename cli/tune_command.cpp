// isobit tune: finds the fastest schedules for kernels, a workload or a model, and stores them.

#include "output_path.h"
#include "ray.h"
#include "selection.h"
#include "support/error.h"
#include "support/text.h"
#include "sweeping.h"

namespace isobit::cli {
namespace {

void print_plan(const Workload& workload, bool as_json) {
  validate(workload);
  if (as_json) return fmt::print("{}", workload_json(workload));
  for (const Case& item : workload) fmt::print("{}\n", name_of(item));
  fmt::print("{}\n", count_of(workload.size(), "case", "cases"));
}

ExitStatus run_tune(const Arguments& arguments) {
  if (arguments.has("--ray") && !arguments.has("--dry-run")) tune_on_ray(arguments);
  const SweepOptions options{
      .task = Task::Tune,
      .each = {.exhaustive = arguments.has("--exhaustive"), .retune = arguments.has("--retune")},
      .devices = chosen_devices(arguments, /*all_alike=*/true),
      .budget_seconds = arguments.seconds("--budget")};
  const Workload workload =
      select_cases(arguments, named_workload(arguments, options.devices.front().kind));
  if (arguments.has("--dry-run")) {
    print_plan(workload, arguments.has("--json"));
    return kFine;
  }
  check_output_path(arguments, kTableFormat);
  // The sweep stores each winner in the cache, and only warns if it can't. Without --out, that
  // would lose them, and add_to_table() fails.
  return status_of(run_and_show(arguments, workload, options, [&](auto results) {
    add_to_table(results, arguments.text("--out"));
  }));
}

const Registration kTune(
    {"tune", "Search for the fastest schedules, check them, and store the winners",
     sweep_options({{"--dry-run", "", "Print the cases and run none; with --json, as a workload"},
                    {"--budget", "TIME", "Stop after this long; another run goes on from there"},
                    {"--exhaustive", "", "Try four times as many candidates, each in full"},
                    {"--retune", "", "Measure again what the cache already has"},
                    {"--ray", "ADDRESS", "Run on this Ray cluster, for each kind of device in it"},
                    {"--out", "FILE", "Also store these cases in this table, beside its others"}}),
     run_tune});

}  // namespace
}  // namespace isobit::cli
