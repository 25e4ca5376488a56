// Bundles: the schedules and binaries of a workload in one file. With ISOBIT_BUNDLE naming it, a
// process runs that workload with no compiler and no writable disk.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "isobit/tuning.h"

namespace isobit {

struct BundleSummary {
  int64_t buckets = 0;
  int64_t tuned_buckets = 0;  // Those that a table covers.
  int64_t binaries = 0;
  int64_t bytes = 0;
};

// Compiles for each target ("sm_90a", "gfx942", "host", or a SKU such as "sm_90a-114") with no GPU,
// under the schedules that the tables give here and now. A case stands for every dyn size up to its
// own, and for both widths of the `index` tensors if it binds none. Throws isobit::Error.
BundleSummary write_bundle(const std::string& path, const Workload& workload,
                           std::span<const std::string> targets);

}  // namespace isobit
