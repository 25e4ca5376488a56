// isobit bundle: packs a workload's schedules and binaries into one file, with no GPU.

#include <algorithm>

#include "isobit/bundle.h"
#include "listing.h"
#include "output_path.h"
#include "selection.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::cli {
namespace {

std::vector<std::string> chosen_targets(const Arguments& arguments) {
  std::vector<std::string> targets;
  for (const std::string& list : arguments.list("--target")) {
    for (const std::string_view target : split(list, ',')) targets.push_back(lowercase(target));
  }
  if (targets.empty()) targets.push_back(devices().front().target);
  return targets;
}

ExitStatus run_bundle(const Arguments& arguments) {
  check_output_path(arguments, kBundleFormat);
  const std::vector<std::string> targets = chosen_targets(arguments);
  const auto is_host = [](const std::string& target) {
    return target.starts_with("host") || target.starts_with("cpu");
  };
  // A workload file may give smaller sizes for the host.
  const DeviceKind sizes_for =
      std::ranges::all_of(targets, is_host) ? DeviceKind::Cpu : DeviceKind::Cuda;
  const std::string path = arguments.text("--out");
  const BundleSummary made =
      write_bundle(path, named_workload(arguments, sizes_for, /*lists_packing=*/true), targets);
  print({{"bundles",
          {"path", "buckets", "tuned", "binaries", "bytes"},
          {{path, made.buckets, made.tuned_buckets, made.binaries, made.bytes}}}},
        arguments.has("--json"));
  return kFine;
}

const Registration kBundle(
    {"bundle", "Pack schedules and binaries into one file, for ISOBIT_BUNDLE; it needs no GPU",
     input_options({{"--target", "NAME",
                     "sm_90a, gfx942, host, ..., or a SKU such as sm_90a-132 (the best device's)",
                     Option::Any},
                    {"--out", "FILE",
                     "The bundle to write; a case covers all dyn sizes up to its own",
                     Option::Required},
                    json_option()}),
     run_bundle});

}  // namespace
}  // namespace isobit::cli
