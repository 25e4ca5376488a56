#include "tuner/search/space.h"

#include <algorithm>

#include "runtime/calls/schedule_choice.h"

namespace isobit::tuner {
namespace {

using codegen::Schedule;

// How far down the model's ranking the search goes in each stage, unless it is exhaustive.
constexpr size_t kCandidatesPerStage = 32;

}  // namespace

Schedule requested_schedule(const Subject& subject, const TaskOptions& options) {
  if (!options.schedule.empty()) return codegen::parse_schedule(options.schedule);
  return runtime::choose_schedule(subject.specialization, subject.dyn).schedule;
}

std::optional<cache::TableEntry> stored_entry(const Subject& subject) {
  const cache::TableKey key = runtime::table_entry(subject.specialization, subject.dyn).key;
  const cache::Table table = cache::user_entries(key);
  const cache::TableEntry* found = table.find(key);
  if (found == nullptr) return std::nullopt;
  const auto choice = runtime::choose_schedule(subject.specialization, subject.dyn);
  if (!choice.exact || choice.origin != "tuned") return std::nullopt;
  return *found;
}

Space::Space(const Subject& subject, const TaskOptions& options, int breadth)
    : problem_(subject.specialization.problem) {
  const Schedule current = requested_schedule(subject, options);
  const std::vector<int64_t> bucket = runtime::bucket_of(subject.dyn);
  for (int stage = 0; stage < std::ssize(problem_.plan.stages); ++stage) {
    auto& list = stages_.emplace_back(codegen::stage_schedules(problem_, stage, bucket));
    if (!options.exhaustive) list.resize(std::min(list.size(), kCandidatesPerStage));
    std::vector<codegen::StageSchedule> more;
    if (breadth > 1) more = codegen::stage_schedules(problem_, stage, bucket, breadth);
    if (stage < std::ssize(current)) more.push_back(current[stage]);
    for (const codegen::StageSchedule& schedule : more) {
      if (std::ranges::count(list, schedule) == 0) list.push_back(schedule);
    }
  }
}

bool Space::runs(const Schedule& schedule, size_t stage) const {
  if (stage == 0) return true;
  const codegen::Executable executable = codegen::lower(problem_, schedule);
  return std::ranges::count(executable.steps, stage, &codegen::Step::stage) > 0;
}

// A stage takes its next candidate whenever it runs. Once it has none left, it absorbs no other.
std::vector<Schedule> Space::covering() const {
  Schedule defaults;
  for (const auto& list : stages_) defaults.push_back(list.front());
  std::vector<Schedule> schedules;
  std::vector<size_t> taken(stages_.size());
  while (true) {
    Schedule schedule = defaults;
    bool is_new = schedules.empty();
    for (size_t stage = 0; stage < stages_.size(); ++stage) {
      if (!runs(schedule, stage)) continue;
      const bool has_more = taken[stage] < stages_[stage].size();
      schedule[stage] = has_more ? stages_[stage][taken[stage]++] : alone(schedule, stage);
      is_new |= has_more;
    }
    if (!is_new) return schedules;
    schedules.push_back(std::move(schedule));
  }
}

codegen::StageSchedule Space::alone(Schedule schedule, size_t stage) const {
  for (const codegen::StageSchedule& candidate : stages_[stage]) {
    schedule[stage] = candidate;
    if (stage + 1 == stages_.size() || runs(schedule, stage + 1)) return candidate;
  }
  return stages_[stage].front();
}

}  // namespace isobit::tuner
