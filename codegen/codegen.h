// The compiler's front door: the schedules that a problem has, and the launches for one of them.
#pragma once

#include <span>
#include <vector>

#include "codegen/executable.h"
#include "codegen/plan.h"
#include "codegen/schedule.h"
#include "support/target.h"

namespace isobit::codegen {

// What compiled code may assume of an argument. All other strides are run-time values.
struct Layout {
  bool unit_stride = true;  // The last axis has stride 1.
  // A power of two up to 16 that divides the address and, in bytes, each stride that is a run-time
  // value. At least the element's size.
  int alignment = 16;
  // No stride is negative, or zero on an axis longer than 1, or 2^39 bytes or more.
  bool ordinary = true;

  friend bool operator==(Layout, Layout) = default;
};

// Everything but the schedule that the code depends on.
struct Problem {
  Plan plan;
  std::vector<Layout> layouts;  // For each tensor of the plan.
  Target target;
};

// `layouts` has an entry for each parameter, or none if they are all compact and 16-byte aligned.
Problem make_problem(language::Program program, std::vector<Layout> layouts, const Target& target);

// The layout of a compact tensor at an aligned address, for all dyn sizes.
Layout compact_layout(const language::Program& program, language::TensorId tensor);

// The legal schedules of one stage that are worth trying at these dyn sizes, the most promising
// first, by a model of traffic and parallelism. Never empty. Stages can be chosen independently.
// A greater `breadth` gives about that many times as many.
std::vector<StageSchedule> stage_schedules(const Problem& problem, int stage,
                                           std::span<const int64_t> dyn, int breadth = 1);

// The first of each stage's schedules.
Schedule default_schedule(const Problem& problem, std::span<const int64_t> dyn);

// Whether lower() accepts it. A legal schedule gives the right bits at every dyn size.
bool is_legal(const Problem& problem, const Schedule& schedule);

Executable lower(const Problem& problem, const Schedule& schedule);

// The planner's notes, then those of each route that runs. The schedule must be legal.
Notes explain(const Problem& problem, const Schedule& schedule);

}  // namespace isobit::codegen
