// What isobit finds on this machine and keeps for this process: devices, compilers, the cache and
// the counters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "isobit/tensor.h"

namespace isobit {

std::string_view version();

struct DeviceDescription {
  DeviceId id;
  std::string name;    // "NVIDIA H100 80GB HBM3"
  std::string target;  // "sm_90a"
  std::string sku;     // "sm_90a-132": the architecture and the processor count. Tables go by it.
  std::string matrix_unit;  // "hopper"
  std::string driver;       // "CUDA 13.0"; empty for the host.
  int64_t memory_bytes = 0;
};

// Every usable device, the host last.
std::vector<DeviceDescription> devices();
// The first GPU, or else the host.
DeviceId best_device();

// A driver or a compiler that isobit looks for.
struct Component {
  std::string name;
  bool found = false;
  std::string detail;  // Its version, or why it is missing and what to do.
};

std::vector<Component> components();

// Whether a launch may begin while the one before it drains, on devices that can do so (NVIDIA's
// programmatic dependent launch). It is on at first, unless ISOBIT_PDL=0.
void set_launch_overlap(bool enabled);

struct Counter {
  std::string_view name;  // "compiles", "disk_hits", "launches", ...
  std::string_view help;
  int64_t value = 0;
};

// Totals for this process.
std::vector<Counter> stats();
// The same in Prometheus' text format, as isobit_NAME_total.
std::string prometheus_stats();

// ISOBIT_CACHE_DIR, or else isobit/ under XDG_CACHE_HOME or ~/.cache. Empty if none is set.
std::string cache_folder();

struct CacheEntry {
  enum Kind { Binary, Table } kind = Binary;
  std::string path;
  std::string label;  // A binary's symbol and target, or a table's SKU and number of entries.
  int64_t bytes = 0;
  std::string problem;  // Why it can't be used. Empty if it is sound.
};

// Reads and verifies every file of the cache.
std::vector<CacheEntry> cache_entries();

// Removes damaged binaries, then the least recently used ones until the rest fit in `keep_bytes`:
// by default, the cache's limit. Returns what it removed. Tables are never removed.
std::vector<CacheEntry> prune_cache(std::optional<int64_t> keep_bytes = std::nullopt);

}  // namespace isobit
