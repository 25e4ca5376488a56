// Compiles a sweep's later cases into the disk cache, on the cores that are idle while a GPU is
// checked and timed. Only `dot` stages take long enough to be worth it.
#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_set>
#include <vector>

#include "isobit/tuning.h"
#include "runtime/devices/device.h"

namespace isobit::tuner {

class Lookahead {
 public:
  // Starts at once, and keeps the references. Its destructor waits for the compilations under way.
  Lookahead(runtime::Device& device, const Workload& workload, const SweepOptions& options,
            int threads);

 private:
  void work(const std::stop_token& stop);
  std::optional<codegen::Unit> next_unit();
  void add_units(const Case& item);

  runtime::Device& device_;
  const Workload& workload_;
  const SweepOptions& options_;
  std::mutex mutex_;
  size_t next_case_ = 0;
  std::deque<codegen::Unit> units_;
  std::unordered_set<std::string> seen_;  // Hashes of the units' identities.
  std::vector<std::jthread> threads_;     // Last, so that they stop first.
};

}  // namespace isobit::tuner
