#include "codegen/codegen.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "codegen/route.h"
#include "support/error.h"

namespace isobit::codegen {
namespace {

auto all_routes() {
  return std::array{&map_route(), &mma_route(), &wgmma_route(), &mfma_route(), &attention_route()};
}

const Route* find_route(std::string_view name) {
  for (const Route* route : all_routes()) {
    if (route->name() == name) return route;
  }
  return nullptr;
}

}  // namespace

Layout compact_layout(const language::Program& program, language::TensorId tensor) {
  const auto& shape = program.tensors[tensor].shape;
  if (shape.size() < 2) return {};
  const int64_t row = program.constant(shape.back()).value_or(1) % 16;
  return {.alignment =
              static_cast<int>(std::gcd(row * size_of(program.tensors[tensor].dtype), 16))};
}

Problem make_problem(language::Program program, std::vector<Layout> layouts, const Target& target) {
  Problem problem{make_plan(std::move(program), target.unit), std::move(layouts), target};
  const language::Program& planned = problem.plan.program;
  for (size_t tensor = problem.layouts.size(); tensor < planned.tensors.size(); ++tensor) {
    problem.layouts.push_back(compact_layout(planned, static_cast<int>(tensor)));
  }
  return problem;
}

std::vector<StageSchedule> stage_schedules(const Problem& problem, int stage,
                                           std::span<const int64_t> dyn, int breadth) {
  std::vector<Candidate> candidates;
  for (const Route* route : all_routes()) {
    std::ranges::move(route->candidates(problem, stage, dyn, breadth),
                      std::back_inserter(candidates));
  }
  ISOBIT_ASSERT(!candidates.empty());
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  std::vector<StageSchedule> schedules;
  schedules.reserve(candidates.size());
  for (Candidate& candidate : candidates) schedules.push_back(std::move(candidate.schedule));
  return schedules;
}

Schedule default_schedule(const Problem& problem, std::span<const int64_t> dyn) {
  Schedule schedule;
  for (int stage = 0; stage < std::ssize(problem.plan.stages); ++stage) {
    schedule.push_back(stage_schedules(problem, stage, dyn).front());
  }
  return schedule;
}

bool is_legal(const Problem& problem, const Schedule& schedule) {
  if (schedule.size() != problem.plan.stages.size()) return false;
  for (int stage = 0; stage < std::ssize(schedule); ++stage) {
    const Route* route = find_route(schedule[stage].route);
    if (!route || !route->is_legal(problem, stage, schedule[stage])) return false;
  }
  return true;
}

Executable lower(const Problem& problem, const Schedule& schedule) {
  if (!is_legal(problem, schedule)) {
    fail(ErrorKind::Argument, "{}: '{}' is not a legal schedule for these arguments on {}",
         problem.plan.program.name, to_string(schedule), problem.target.name);
  }
  Executable executable{problem.plan.program};
  for (int stage = 0; stage < std::ssize(schedule); ++stage) {
    const Route& route = *find_route(schedule[stage].route);
    route.lower(problem, stage, schedule[stage], executable);
    stage += route.fused_stages(schedule[stage]);
  }
  return executable;
}

Notes explain(const Problem& problem, const Schedule& schedule) {
  Notes notes = problem.plan.notes;
  for (int stage = 0; stage < std::ssize(schedule); ++stage) {
    const Route& route = *find_route(schedule[stage].route);
    route.explain(problem, stage, schedule[stage], notes);
    stage += route.fused_stages(schedule[stage]);
  }
  return notes;
}

}  // namespace isobit::codegen
