#include "runtime/loading/report.h"

#include <algorithm>
#include <set>

#include "runtime/loading/pipeline.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::runtime {
namespace {

using language::Program;

void add_to_list(std::string& list, std::string_view item) {
  list.append(list.empty() ? "" : ", ").append(item);
}

int64_t line_of(const Program& program, language::Span span) {
  const std::string_view text = program.source->text;
  return std::ranges::count(text.substr(0, span.offset), '\n') + 1;
}

// What a stage computes, with those after it that have no step of their own.
std::string results_of(const codegen::Plan& plan, std::span<const codegen::Step> steps, int first) {
  int end = first + 1;
  while (end < std::ssize(plan.stages) &&
         std::ranges::count(steps, end, &codegen::Step::stage) == 0) {
    ++end;
  }
  std::string names;
  for (int stage = first; stage < end; ++stage) {
    for (const language::Store& store : plan.stages[stage].stores) {
      add_to_list(names, plan.program.tensors[store.tensor].name);
    }
  }
  return names;
}

std::string list_launches(const codegen::Problem& problem, const codegen::Executable& executable,
                          std::span<const int64_t> dyn) {
  std::string lines;
  int launches = 0;
  for (size_t i = 0; i < executable.steps.size(); ++i) {
    const codegen::Step& step = executable.steps[i];
    const int64_t blocks = executable.program.evaluate(step.blocks, dyn);
    if (blocks <= 0) continue;
    const auto later = std::span(executable.steps).subspan(i + 1);
    const bool prepares = std::ranges::count(later, step.stage, &codegen::Step::stage) > 0;
    lines += fmt::format("  {}. {}: {} of {}, {} {}\n", ++launches, step.unit.symbol,
                         count_of(blocks, "block", "blocks"),
                         count_of(step.threads, "thread", "threads"),
                         prepares ? "preparing for" : "computing",
                         results_of(problem.plan, executable.steps, step.stage));
  }
  return fmt::format("{}\n{}", count_of(launches, "launch", "launches"), lines);
}

std::string list_workspace(const codegen::Executable& executable, std::span<const int64_t> dyn) {
  const Program& program = executable.program;
  std::string text =
      fmt::format("{} of workspace\n", count_of(workspace_bytes(executable, dyn), "byte", "bytes"));
  for (language::TensorId id = 0; id < std::ssize(program.tensors); ++id) {
    const language::Tensor& tensor = program.tensors[id];
    if (tensor.role != Role::Temporary || temporary_bytes(program, tensor, dyn) == 0) continue;
    std::string shape;
    for (const language::NodeId extent : tensor.shape) {
      add_to_list(shape, std::to_string(program.evaluate(extent, dyn)));
    }
    const auto store = std::ranges::find(program.stores, id, &language::Store::tensor);
    text += fmt::format("  {}: {}[{}], {} bytes, {}\n", tensor.name, name_of(tensor.dtype), shape,
                        temporary_bytes(program, tensor, dyn),
                        store == program.stores.end()
                            ? "the schedule's own"
                            : fmt::format("from line {}", line_of(program, store->span)));
  }
  return text;
}

std::string list_notes(const codegen::Notes& notes, const Program& program,
                       std::span<const int64_t> dyn) {
  std::set<std::pair<int64_t, std::string_view>> missed;
  for (const auto& [span, reason, temporary] : notes) {
    if (temporary && temporary_bytes(program, program.tensors[*temporary], dyn) == 0) continue;
    missed.emplace(line_of(program, span), reason);
  }
  std::string text = count_of(std::ssize(missed), "missed fusion", "missed fusions") + "\n";
  for (const auto& [line, reason] : missed) {
    text += fmt::format("  {}:{}: {}\n", program.source->origin, line, reason);
  }
  return text;
}

}  // namespace

std::string report(const codegen::Problem& problem, const codegen::Schedule& schedule,
                   std::string_view origin, std::span<const int64_t> dyn) {
  const codegen::Executable executable = codegen::lower(problem, schedule);
  const Program& program = executable.program;
  std::string sizes;
  for (size_t i = 0; i < dyn.size(); ++i) {
    sizes += fmt::format("{} {}={}", i == 0 ? " with" : "", program.dyn_sizes[i], dyn[i]);
  }
  return fmt::format("{} for {}{}\n{} schedule: {}\n\n{}\n{}\n{}", program.name,
                     problem.target.name, sizes, origin, to_string(schedule),
                     list_launches(problem, executable, dyn), list_workspace(executable, dyn),
                     list_notes(codegen::explain(problem, schedule), program, dyn));
}

}  // namespace isobit::runtime
