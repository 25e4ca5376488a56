// The schedules that are worth trying on a subject.
#pragma once

#include <optional>
#include <vector>

#include "cache/table.h"
#include "tuner/cases/subject.h"

namespace isobit::tuner {

// The one in the options, or else the one that a call gets today.
codegen::Schedule requested_schedule(const Subject& subject, const TaskOptions& options);

// The user's entry for the subject's own bucket, if a call would get it.
std::optional<cache::TableEntry> stored_entry(const Subject& subject);

class Space {
 public:
  // `breadth` is that of codegen::stage_schedules().
  Space(const Subject& subject, const TaskOptions& options, int breadth = 1);

  // For each stage, its candidates in the model's order, the default first. They include those of
  // the requested schedule, which may be a neighbouring bucket's winner.
  const std::vector<std::vector<codegen::StageSchedule>>& stages() const { return stages_; }

  // A stage doesn't run if an earlier one does its work too.
  bool runs(const codegen::Schedule& schedule, size_t stage) const;

  // A few schedules that between them run every candidate. The first is the default.
  std::vector<codegen::Schedule> covering() const;

 private:
  // The first candidate of a running stage under which the next one runs too, if there is one.
  codegen::StageSchedule alone(codegen::Schedule schedule, size_t stage) const;

  const codegen::Problem& problem_;
  std::vector<std::vector<codegen::StageSchedule>> stages_;
};

}  // namespace isobit::tuner
