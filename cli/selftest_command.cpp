// isobit selftest: whether the promise holds on a device, as a report fit for a bug tracker.

#include <algorithm>

#include "isobit/selftest.h"
#include "listing.h"
#include "progress_bar.h"
#include "selection.h"
#include "support/error.h"
#include "sweeping.h"

namespace isobit::cli {
namespace {

std::vector<Result> check_kernels(DeviceId device) {
  const Workload workload = selftest_workload();
  ProgressBar bar(workload.size());
  SweepOptions options{.task = Task::Check, .devices = {device}, .isolate = true};
  if (ProgressBar::is_visible()) {
    options.on_progress = [&](size_t index, auto, auto) { bar.show(name_of(workload[index])); };
  }
  options.on_result = [&](size_t /*index*/, const Result& /*result*/) { bar.finish_one(); };
  std::vector<Result> results = run_sweep(workload, options);
  bar.erase();
  return results;
}

Listing list_system(DeviceId id) {
  Listing listing{"system", {"part", "detail"}, {{"isobit", std::string(version())}}};
  for (const DeviceDescription& device : devices()) {
    if (device.id != id) continue;
    listing.rows.push_back({to_string(id), fmt::format("{} ({})", device.name, device.sku)});
  }
  for (const Component& part : components()) {
    if (part.found) listing.rows.push_back({part.name, part.detail});
  }
  return listing;
}

Listing list_models(const UnitProbe& probe) {
  Listing listing{"models", {"model", "assumed", "sums", "differing", "example"}};
  for (const ModelFit& fit : probe.fits) {
    listing.rows.push_back({fit.model, listing.rows.empty(), fit.sums, fit.differing, fit.example});
  }
  return listing;
}

Listing list_kernels(const std::vector<Result>& results) {
  Listing listing{"kernels", {"case", "bits_compared", "bits_differing", "problem"}};
  for (const Result& result : results) {
    std::string problem = result.error;
    for (const Trial& trial : result.trials) {
      if (!trial.fault.empty())
        problem += fmt::format("under '{}': {}", trial.schedule, trial.fault);
    }
    listing.rows.push_back({result.name, result.bits_compared, result.bits_differing, problem});
  }
  return listing;
}

std::string verdict(ExitStatus status, const std::optional<UnitProbe>& probe) {
  if (status == kFine) return "the matrix unit follows its model, and every kernel is exact";
  if (status != kMismatch) return "not every test could run";
  if (probe && probe->exact_sums_agree && !probe->agrees()) {
    return fmt::format("the matrix unit doesn't follow the {} model", probe->fits.front().model);
  }
  return "compiled code gives wrong bits";
}

ExitStatus run_selftest(const Arguments& arguments) {
  const DeviceId device = chosen_devices(arguments, /*all_alike=*/false).front();
  // The kernels go first, because their worker can't be forked once this process uses a GPU.
  const std::vector<Result> results = check_kernels(device);
  std::vector<Listing> report{list_system(device), list_kernels(results)};
  ExitStatus status = status_of(results);
  std::optional<UnitProbe> probe;
  std::string note;
  try {
    probe = probe_matrix_unit(device);
    report.push_back(list_models(*probe));
    if (!probe->agrees()) status = kMismatch;
  } catch (const Error& error) {
    note = fmt::format("; the matrix unit can't be probed: {}", error.what());
    if (status == kFine) status = kEnvironment;
  }
  report.push_back(
      {"result", {"passed", "verdict"}, {{status == kFine, verdict(status, probe) + note}}});
  print(report, arguments.has("--json"));
  return status;
}

const Registration kSelftest({"selftest",
                              "Probe a device's matrix unit, and check every shipped kernel on it",
                              {{"--device", "DEVICE", "cpu, cuda[:N] or hip[:N] (the best one)"},
                               json_option()},
                              run_selftest});

}  // namespace
}  // namespace isobit::cli
