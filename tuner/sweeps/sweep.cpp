#include "tuner/sweeps/sweep.h"

#include <poll.h>

#include <algorithm>
#include <list>

#include "cache/table.h"
#include "support/fork_barrier.h"
#include "support/ieee_arithmetic.h"
#include "tuner/sweeps/worker.h"

namespace isobit::tuner {
namespace {

class Sweep {
 public:
  Sweep(const Workload& workload, const SweepOptions& options, const DeviceOpener& open)
      : workload_(workload),
        options_(options),
        open_(open),
        deadline_(options.budget_seconds ? time_after(*options.budget_seconds)
                                         : Clock::time_point::max()) {
    for (const Case& item : workload) {
      results_.push_back({.status = Result::Skipped, .name = name_of(item)});
    }
  }

  std::vector<Result> run_here(DeviceId device) && {
    Workbench workbench(open_(device));
    for (size_t index = 0; index < workload_.size() && Clock::now() < deadline_; ++index) {
      Monitor monitor;
      if (options_.on_progress) monitor.progress = std::bind_front(options_.on_progress, index);
      const ForkBarrier barrier;
      finish(index, run_case(workload_[index], options_, workbench, monitor));
    }
    return std::move(results_);
  }

  std::vector<Result> run_in_workers(const std::vector<DeviceId>& devices) && {
    std::list<Worker> workers;
    for (const DeviceId device : devices) workers.emplace_back(workload_, options_, open_, device);
    size_t next = 0;
    while (Clock::now() < deadline_) {
      for (Worker& worker : workers) {
        if (!worker.current() && next < workload_.size()) worker.start(next++);
      }
      workers.remove_if([](const Worker& worker) { return !worker.current(); });
      if (workers.empty()) break;
      advance(workers);
    }
    cache::reload_tables();
    return std::move(results_);
  }

 private:
  void finish(size_t index, Result result) {
    results_[index] = std::move(result);
    if (options_.on_result) options_.on_result(index, results_[index]);
  }

  // Waits until a worker has news or is overdue, and deals with it.
  void advance(std::list<Worker>& workers) {
    std::vector<pollfd> descriptors;
    Clock::time_point wake = std::min(deadline_, time_after(60));
    for (Worker& worker : workers) {
      descriptors.push_back({worker.descriptor(), POLLIN});
      wake = std::min(wake, worker.deadline());
    }
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(wake - Clock::now()).count();
    if (poll(descriptors.data(), descriptors.size(), std::max<int>(wait, 0)) < 0) return;
    auto descriptor = descriptors.begin();
    for (Worker& worker : workers) {
      const size_t index = *worker.current();
      if (auto result = worker.advance(descriptor++->revents != 0)) {
        finish(index, std::move(*result));
      }
    }
  }

  const Workload& workload_;
  const SweepOptions& options_;
  const DeviceOpener& open_;
  Clock::time_point deadline_;
  std::vector<Result> results_;
};

}  // namespace

std::vector<Result> sweep(const Workload& workload, const SweepOptions& options,
                          const DeviceOpener& open) {
  const IeeeArithmetic ieee;
  validate(workload);
  std::vector<DeviceId> devices = options.devices;
  if (devices.empty()) devices = {options.isolate ? probe_devices().front().id : best_device()};
  Sweep run(workload, options, open);
  return options.isolate ? std::move(run).run_in_workers(devices)
                         : std::move(run).run_here(devices.front());
}

}  // namespace isobit::tuner

std::vector<isobit::Result> isobit::run_sweep(const Workload& workload,
                                              const SweepOptions& options) {
  return tuner::sweep(workload, options, runtime::open_device);
}
