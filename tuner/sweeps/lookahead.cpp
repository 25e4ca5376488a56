#include "tuner/sweeps/lookahead.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/loading/code_store.h"
#include "support/hash.h"
#include "support/log.h"
#include "tuner/search/space.h"

namespace isobit::tuner {

Lookahead::Lookahead(runtime::Device& device, const Workload& workload, const SweepOptions& options,
                     int threads)
    : device_(device), workload_(workload), options_(options) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

void Lookahead::work(const std::stop_token& stop) {
  constexpr int kLowestPriority = 19;
  setpriority(PRIO_PROCESS, gettid(), kLowestPriority);
  while (!stop.stop_requested()) {
    try {
      const std::optional<codegen::Unit> unit = next_unit();
      if (!unit) return;
      runtime::store_code(device_, *unit);
    } catch (const std::exception& error) {
      // The case meets the same error in its own turn, and reports it then.
      log(LogLevel::Debug, "compiling ahead: {}", error.what());
    }
  }
}

std::optional<codegen::Unit> Lookahead::next_unit() {
  const std::lock_guard lock(mutex_);
  while (units_.empty() && next_case_ < workload_.size()) add_units(workload_[next_case_++]);
  if (units_.empty()) return std::nullopt;
  codegen::Unit unit = std::move(units_.front());
  units_.pop_front();
  return unit;
}

void Lookahead::add_units(const Case& item) {
  const Subject subject = subject_of(item, device_.target());
  const codegen::Problem& problem = subject.specialization.problem;
  const auto& stages = problem.plan.stages;
  if (std::ranges::count(stages, codegen::Stage::Map, &codegen::Stage::kind) == std::ssize(stages))
    return;
  const TaskOptions& each = options_.each;
  const bool is_tuning = options_.task == Task::Tune;
  if (is_tuning && !each.retune && stored_entry(subject)) return;
  const auto schedules = is_tuning || each.exhaustive
                             ? Space(subject, each).covering()
                             : std::vector<codegen::Schedule>{requested_schedule(subject, each)};
  for (const codegen::Schedule& schedule : schedules) {
    for (codegen::Step& step : codegen::lower(problem, schedule).steps) {
      if (stages[step.stage].kind != codegen::Stage::Map &&
          seen_.insert(hash_bytes(step.unit.identity)).second) {
        units_.push_back(std::move(step.unit));
      }
    }
  }
}

}  // namespace isobit::tuner
