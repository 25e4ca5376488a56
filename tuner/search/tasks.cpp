#include "tuner/search/tasks.h"

#include <algorithm>

#include "cache/table.h"
#include "runtime/calls/schedule_choice.h"
#include "support/error.h"
#include "support/median.h"
#include "tuner/search/race.h"
#include "tuner/search/space.h"

namespace isobit::tuner {
namespace {

using codegen::Schedule;

constexpr int kExhaustiveBreadth = 4;
constexpr size_t kCandidatesInTable = 16;
constexpr int kReportedRounds = 10;
constexpr int kReplaysPerRepetition = 3;

class Job {
 public:
  Job(const Subject& subject, const TaskOptions& options, Workbench& workbench,
      const Monitor& monitor)
      : subject_(subject),
        options_(options),
        workbench_(workbench),
        monitor_(monitor),
        entry_(runtime::table_entry(subject.specialization, subject.dyn)) {
    result_.name = subject.name;
    result_.sku = entry_.key.sku;
  }

  Result check() {
    std::vector<Schedule> schedules{requested_schedule(subject_, options_)};
    if (options_.exhaustive)
      std::ranges::copy(Space(subject_, options_).covering(), std::back_inserter(schedules));
    Trials trials(workbench_, subject_, Task::Check, monitor_, schedules);
    trials.check(schedules);
    if (trials.is_right(schedules[0])) result_.schedule = codegen::to_string(schedules[0]);
    trials.report(result_);
    return result_;
  }

  Result bench() {
    require_work();
    const std::vector<Schedule> schedules{requested_schedule(subject_, options_)};
    Trials trials(workbench_, subject_, Task::Bench, monitor_, schedules);
    if (!trials.check(schedules).empty()) repeat(trials, schedules[0]);
    trials.report(result_);
    if (const auto stored = stored_entry(subject_)) add_stored_candidates(*stored);
    return result_;
  }

  Result tune() {
    require_work();
    if (const auto stored = stored_entry(subject_); stored && !options_.retune)
      return recall(*stored);
    const Space space(subject_, options_, options_.exhaustive ? kExhaustiveBreadth : 1);
    const std::vector<Schedule> starts = space.covering();
    Trials trials(workbench_, subject_, Task::Tune, monitor_, starts);
    const auto start = std::ranges::find_if(
        starts, [&](const Schedule& schedule) { return !trials.check({&schedule, 1}).empty(); });
    if (start != starts.end()) {
      Schedule best = *start;
      for (size_t stage = 0; stage < space.stages().size(); ++stage) {
        if (space.runs(best, stage))
          best = search_stage(trials, best, stage, space.stages()[stage]);
      }
      time_against(trials, best, trials.is_right(starts[0]) ? starts[0] : best);
    }
    trials.report(result_);
    if (!result_.schedule.empty()) store();
    return result_;
  }

 private:
  void require_work() const {
    const auto& tensors = subject_.specialization.program.tensors;
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].role != Role::Input && subject_.views[i].elements() > 0) return;
    }
    fail(ErrorKind::Argument, "its outputs are empty, so there is nothing to time");
  }

  Schedule search_stage(Trials& trials, const Schedule& incumbent, size_t stage,
                        const std::vector<codegen::StageSchedule>& candidates) const {
    std::vector<Schedule> schedules{incumbent};
    for (const codegen::StageSchedule& candidate : candidates) {
      if (candidate != incumbent[stage]) schedules.emplace_back(incumbent)[stage] = candidate;
    }
    schedules = trials.check(schedules);
    size_t timed = 0;
    const auto measure = [&](size_t i) {
      timed = std::max(timed, i + 1);
      monitor_.progress("timing", static_cast<double>(timed) / schedules.size());
      return trials.microseconds(schedules[i]);
    };
    const RaceOutcome outcome = race(schedules.size(), measure, options_.exhaustive);
    for (size_t i = 0; i < schedules.size(); ++i) trials.set_time(schedules[i], outcome.times[i]);
    return schedules[outcome.winner];
  }

  void time_against(Trials& trials, const Schedule& winner, const Schedule& baseline) {
    const auto times = interleaved_medians(
        winner == baseline ? std::vector<size_t>{0} : std::vector<size_t>{0, 1}, kReportedRounds,
        [&](size_t i) { return trials.microseconds(i == 0 ? winner : baseline); });
    result_.schedule = codegen::to_string(winner);
    result_.microseconds = times.front();
    result_.default_microseconds = times.back();
    trials.set_time(winner, times.front());
    trials.set_time(baseline, times.back());
  }

  void repeat(Trials& trials, const Schedule& schedule) {
    const auto measure = [&](size_t /*contestant*/) { return trials.microseconds(schedule); };
    for (int i = 0; i < options_.repetitions; ++i) {
      monitor_.progress("timing", static_cast<double>(i) / options_.repetitions);
      result_.repetitions.push_back(interleaved_medians({0}, kReplaysPerRepetition, measure)[0]);
    }
    result_.schedule = codegen::to_string(schedule);
    result_.microseconds = median(result_.repetitions);
    trials.set_time(schedule, result_.microseconds);
  }

  void add_stored_candidates(const cache::TableEntry& stored) {
    for (const auto& [schedule, microseconds] : stored.candidates) {
      if (schedule != result_.schedule || result_.trials.empty()) {
        result_.trials.push_back({schedule, microseconds});
      }
    }
  }

  void set_table(const cache::TableEntry& entry) {
    cache::Table table;
    table.set(entry);
    result_.table = table.text();
  }

  Result recall(const cache::TableEntry& stored) {
    result_.status = Result::Cached;
    add_stored_candidates(stored);
    result_.schedule = stored.schedule;
    result_.microseconds = stored.microseconds;
    result_.default_microseconds = stored.default_microseconds;
    result_.floor_microseconds = stored.floor_microseconds;
    result_.bits_compared = stored.bits_compared;
    set_table(stored);
    return result_;
  }

  void store() {
    entry_.schedule = result_.schedule;
    entry_.microseconds = result_.microseconds;
    entry_.default_microseconds = result_.default_microseconds;
    entry_.floor_microseconds = result_.floor_microseconds;
    entry_.bits_compared = result_.bits_compared;
    std::vector<Trial> timed = result_.trials;
    std::erase_if(timed, [](const Trial& trial) { return !trial.fault.empty(); });
    std::ranges::stable_sort(timed, {}, &Trial::microseconds);
    timed.resize(std::min(timed.size(), kCandidatesInTable));
    for (const Trial& trial : timed) entry_.candidates[trial.schedule] = trial.microseconds;
    cache::store_in_user_table({entry_});
    set_table(entry_);
  }

  const Subject& subject_;
  const TaskOptions& options_;
  Workbench& workbench_;
  const Monitor& monitor_;
  cache::TableEntry entry_;
  Result result_;
};

}  // namespace

Result perform(Task task, const Subject& subject, const TaskOptions& options, Workbench& workbench,
               const Monitor& monitor) {
  if (options.repetitions < 1) fail(ErrorKind::Argument, "a benchmark needs a repetition or more");
  if (task == Task::Tune && !options.schedule.empty()) {
    fail(ErrorKind::Argument, "tuning finds the schedule, so it can't be given one");
  }
  Job job(subject, options, workbench, monitor);
  return task == Task::Check ? job.check() : task == Task::Tune ? job.tune() : job.bench();
}

}  // namespace isobit::tuner
