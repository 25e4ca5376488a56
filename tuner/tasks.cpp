#include "tuner/tasks.h"

#include <algorithm>

#include "cache/table.h"
#include "runtime/schedule_choice.h"
#include "support/error.h"
#include "tuner/race.h"

namespace isobit::tuner {
namespace {

using codegen::Schedule;

// How far down the model's ranking the search goes in each stage, unless it is exhaustive.
constexpr size_t kCandidatesPerStage = 32;
constexpr size_t kCandidatesInTable = 16;
constexpr int kReportedRounds = 10;
constexpr int kReplaysPerRepetition = 3;

// For each stage, its schedules in the model's order, the default first.
using Space = std::vector<std::vector<codegen::StageSchedule>>;

class Job {
 public:
  Job(const Subject& subject, const TaskOptions& options, Workbench& workbench,
      const Monitor& monitor)
      : subject_(subject),
        problem_(subject.specialization.problem),
        options_(options),
        workbench_(workbench),
        monitor_(monitor),
        entry_(runtime::table_entry(subject.specialization, subject.dyn)) {
    result_.name = subject.name;
    result_.sku = entry_.key.sku;
  }

  Result check() {
    std::vector<Schedule> schedules{requested_schedule()};
    if (options_.exhaustive) std::ranges::copy(covering(space()), std::back_inserter(schedules));
    Trials trials(workbench_, subject_, Task::Check, monitor_, schedules);
    trials.check(schedules);
    if (trials.is_right(schedules[0])) result_.schedule = codegen::to_string(schedules[0]);
    trials.report(result_);
    return result_;
  }

  Result bench() {
    require_work();
    const std::vector<Schedule> schedules{requested_schedule()};
    Trials trials(workbench_, subject_, Task::Bench, monitor_, schedules);
    if (!trials.check(schedules).empty()) repeat(trials, schedules[0]);
    trials.report(result_);
    if (const auto stored = stored_entry()) add_stored_candidates(*stored);
    return result_;
  }

  Result tune() {
    require_work();
    if (const auto stored = stored_entry(); stored && !options_.retune) return recall(*stored);
    const Space candidates = space();
    const std::vector<Schedule> starts = zipped(candidates);
    Trials trials(workbench_, subject_, Task::Tune, monitor_, starts);
    const auto start = std::ranges::find_if(
        starts, [&](const Schedule& schedule) { return !trials.check({&schedule, 1}).empty(); });
    if (start != starts.end()) {
      Schedule best = *start;
      for (size_t stage = 0; stage < candidates.size(); ++stage) {
        if (runs(best, stage)) best = search_stage(trials, best, stage, candidates[stage]);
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

  Schedule requested_schedule() const {
    if (!options_.schedule.empty()) return codegen::parse_schedule(options_.schedule);
    return runtime::choose_schedule(subject_.specialization, subject_.dyn).schedule;
  }

  // It includes what a call gets today, which may come from a neighbouring bucket.
  Space space() const {
    const Schedule current = requested_schedule();
    Space all;
    for (int stage = 0; stage < std::ssize(problem_.plan.stages); ++stage) {
      auto& list = all.emplace_back(codegen::stage_schedules(problem_, stage, entry_.key.bucket));
      if (!options_.exhaustive) list.resize(std::min(list.size(), kCandidatesPerStage));
      if (stage < std::ssize(current) && std::ranges::count(list, current[stage]) == 0) {
        list.push_back(current[stage]);
      }
    }
    return all;
  }

  // A stage doesn't run if the one before it does its work too.
  bool runs(const Schedule& schedule, size_t stage) const {
    return std::ranges::count(codegen::lower(problem_, schedule).steps, stage,
                              &codegen::Step::stage) > 0;
  }

  // Schedules that between them run every candidate of every stage.
  std::vector<Schedule> covering(const Space& space) const {
    std::vector<Schedule> schedules = zipped(space);
    for (size_t stage = 1; stage < space.size(); ++stage) {
      const auto runs_stage = [&](const Schedule& schedule) { return runs(schedule, stage); };
      const auto carrier = std::ranges::find_if(schedules, runs_stage);
      if (carrier == schedules.end()) continue;
      Schedule extra = *carrier;
      for (size_t i = 0; i < space[stage].size(); ++i) {
        extra[stage] = space[stage][i];
        if (!runs_stage(schedules[i])) schedules.push_back(extra);
      }
    }
    return schedules;
  }

  // As few schedules as hold every candidate of every stage. The first is the default.
  static std::vector<Schedule> zipped(const Space& space) {
    size_t longest = 1;
    for (const auto& list : space) longest = std::max(longest, list.size());
    std::vector<Schedule> schedules(longest);
    for (size_t i = 0; i < longest; ++i) {
      for (const auto& list : space) schedules[i].push_back(list[i % list.size()]);
    }
    return schedules;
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

  // The user's entry for this very bucket, if a call would get it.
  std::optional<cache::TableEntry> stored_entry() const {
    const runtime::ScheduleChoice choice =
        runtime::choose_schedule(subject_.specialization, subject_.dyn);
    const auto table = cache::user_table(entry_.key.sku);
    const cache::TableEntry* found = table->find(entry_.key);
    if (!found || !choice.exact || choice.origin != "tuned") return std::nullopt;
    return *found;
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
  const codegen::Problem& problem_;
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
