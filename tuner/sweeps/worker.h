// A process that runs cases on one device. A schedule that faults or hangs takes it down, and a new
// one starts the case again without that schedule.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "tuner/search/trials.h"
#include "tuner/sweeps/process.h"
#include "tuner/sweeps/sweep.h"

namespace isobit::tuner {

using Clock = std::chrono::steady_clock;

// Seconds from now. Absurdly long times are cut short of overflow.
Clock::time_point time_after(double seconds);

// The sweep's task on one case, in this process. An Error becomes a failed result.
Result run_case(const Case& item, const SweepOptions& options, Workbench& workbench,
                const Monitor& monitor);

class Worker {
 public:
  // It keeps the references. The process starts with the first case.
  Worker(const Workload& workload, const SweepOptions& options, const DeviceOpener& open,
         DeviceId device)
      : workload_(workload), options_(options), open_(open), device_(device) {}

  // The index of the case that it is on.
  std::optional<size_t> current() const { return current_; }
  void start(size_t index);

  // While it is on a case, call advance() when either of these two is due.
  int descriptor() { return process_->channel().descriptor(); }
  Clock::time_point deadline() const { return deadline_; }
  // Returns the case's result once there is one. Throws if the device can't be used.
  std::optional<Result> advance(bool is_readable);

 private:
  void serve(Channel& parent) const;
  void send_case();
  void stop();
  std::optional<Result> handle(const std::string& line);
  std::optional<Result> recover(const std::string& cause);
  double timeout_seconds() const;

  const Workload& workload_;
  const SweepOptions& options_;
  const DeviceOpener& open_;
  DeviceId device_;
  std::optional<ChildProcess> process_;
  std::optional<size_t> current_;
  std::map<std::string, std::string> fatal_;
  std::string running_;  // The schedule that is on the device now, if any.
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace isobit::tuner
