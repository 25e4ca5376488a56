// The route for Map stages: turns a stage and its knobs into steps.
#include "codegen/route.h"

#include <algorithm>
#include <set>

#include "codegen/map/backend.h"
#include "codegen/map/candidates.h"
#include "codegen/map/emitter.h"
#include "codegen/overlap.h"
#include "support/error.h"

namespace isobit::codegen {
namespace map {
namespace {

using language::NodeId;
using language::Op;
using language::Program;

std::vector<Argument> arguments_of(const Launch& launch) {
  const Program& program = *launch.program;
  std::set<language::TensorId> tensors;
  for (const Part& part : launch.parts) {
    tensors.insert(part.store.tensor);
    if (const auto& rider = part.nest.rider()) tensors.insert(rider->tensor);
    for (const NodeId id : language::reachable(program, part.nest.roots())) {
      if (program[id].op == Op::Load) tensors.insert(static_cast<int>(program[id].value));
    }
  }
  std::erase_if(tensors, [&](language::TensorId tensor) { return launch.is_local(tensor); });
  std::vector<Argument> arguments;
  for (const language::TensorId tensor : tensors) {
    arguments.push_back({Argument::Pointer, tensor});
    if (program.tensors[tensor].role == Role::Temporary) continue;
    const auto rank = std::ssize(program.tensors[tensor].shape);
    for (int axis = 0; axis < rank - (launch.layouts[tensor].unit_stride ? 1 : 0); ++axis) {
      arguments.push_back({Argument::Stride, tensor, axis});
    }
  }
  for (int size = 0; size < std::ssize(program.dyn_sizes); ++size) {
    arguments.push_back({Argument::Size, size});
  }
  return arguments;
}

// Profilers show it. It holds only what every assembler accepts.
std::string symbol_of(const Program& program, size_t step) {
  std::string symbol = "isobit_";
  for (const char c : program.name) {
    const bool is_plain =
        (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
    symbol += is_plain ? c : '_';
  }
  return step == 0 ? symbol : fmt::format("{}_{}", symbol, step);
}

std::string describe(const Fusion& fusion) {
  std::string text = fmt::format("slices of {} indices\n", fusion.depth());
  for (const language::Store& store : fusion.stores) {
    text += fmt::format("store {} barrier={} local={}\n", store.tensor,
                        fusion.after_barrier.contains(store.tensor),
                        fusion.locals.contains(store.tensor));
  }
  return text;
}

std::string identity_of(const Launch& launch, const Pass& pass, std::string_view symbol) {
  const Target& target = launch.target;
  std::string text =
      fmt::format("{}\n{}{} on {}\n{}{}\n", symbol, target.emulated ? "emulated " : "", target.name,
                  describe_processor(target), to_string(to_schedule(launch.knobs, target)),
                  pass.keeps_max ? " keeping the greatest" : "");
  if (launch.releases_first) text += "releasing first\n";
  if (pass.fusion) text += describe(*pass.fusion);
  for (const Argument& argument : launch.arguments) {
    if (argument.kind == Argument::Size) {
      text += fmt::format("size {}\n", launch.program->dyn_sizes[argument.index]);
    } else if (argument.kind == Argument::Pointer) {
      const Layout& layout = launch.layouts[argument.index];
      text += fmt::format("tensor {} {} unit_stride={} alignment={}\n", argument.index,
                          launch.program->tensors[argument.index].name, layout.unit_stride,
                          layout.alignment);
    }
  }
  std::vector<language::Store> stores = pass.stores;
  for (const auto& [carrier, rider] : pass.riders) stores.push_back(rider);
  return text + language::to_string(*launch.program, stores);
}

Unit make_unit(const std::shared_ptr<const Launch>& launch, const Pass& pass,
               const std::string& symbol) {
  const auto compile_launch = [launch, symbol] {
    MlirModule module;
    emit_launch(module, *launch, symbol);
    return compile(module, launch->target);
  };
  const auto listing = [launch, symbol, compile_launch](Listing stage) -> std::string {
    const Target& target = launch->target;
    if (stage == Listing::Source) return {};
    if (stage == Listing::Ptx) {
      return target.vendor == Vendor::Nvidia && !target.emulated ? compile_launch().bytes : "";
    }
    MlirModule module;
    emit_launch(module, *launch, symbol);
    return stage == Listing::Mlir ? module.print() : llvm_listing(module, target);
  };
  return {symbol, identity_of(*launch, pass, symbol), llvm_version, compile_launch, listing};
}

void require_grid_fits(Program& program, const Step& step, const Target& target) {
  if (!target.is_gpu()) return;
  const int64_t limit = target.vendor == Vendor::Amd ? UINT32_MAX / step.threads : INT32_MAX;
  const NodeId fits = program.apply(Op::LessEqual, {step.blocks, program.integer(limit)});
  if (program.constant(fits) == 1) return;
  program.requirements.push_back(
      {fits, fmt::format("a launch of at most {} blocks of {} threads", limit, step.threads)});
}

Step make_step(const Problem& problem, const Knobs& knobs, const Pass& pass, bool releases_first,
               Executable& executable) {
  Program& program = executable.program;
  Step step{.blocks = program.integer(0), .releases_first = releases_first};
  const auto launch =
      std::make_shared<Launch>(Launch{nullptr, problem.layouts, problem.target, knobs,
                                      pass.keeps_max, releases_first, pass.fusion});
  for (size_t added = launch->layouts.size(); added < program.tensors.size(); ++added) {
    launch->layouts.push_back(compact_layout(program, static_cast<int>(added)));
  }
  std::vector<Tiling> tilings;
  for (const language::Store& store : pass.stores) {
    const Nest nest = pass.nest_of(program, store, problem.target, knobs);
    tilings.push_back(make_tiling(program, store, nest, launch->layouts[store.tensor],
                                  problem.target, knobs, pass.depth()));
    step.blocks = program.apply(Op::Add, {step.blocks, tilings.back().blocks});
  }
  if (pass.fusion) {
    launch->slicing = make_slicing(program, *pass.fusion, tilings, problem.target, knobs);
    step.blocks = launch->slicing.blocks;
  }
  // The unit outlives the executable, so its nests refer to a copy of the program.
  launch->program = std::make_shared<const Program>(program);
  for (size_t i = 0; i < tilings.size(); ++i) {
    const language::Store& store = pass.stores[i];
    launch->parts.push_back(
        {store, pass.nest_of(*launch->program, store, problem.target, knobs), tilings[i]});
  }
  step.arguments = launch->arguments = arguments_of(*launch);
  step.threads = launch->threads();
  step.unit = make_unit(launch, pass, symbol_of(program, executable.steps.size()));
  require_grid_fits(program, step, problem.target);
  return step;
}

// They take no workspace.
void drop_locals(Program& program, const Fusion& fusion) {
  for (const auto& [tensor, local] : fusion.locals) {
    std::ranges::fill(program.tensors[tensor].shape, program.integer(0));
  }
}

class MapRoute : public Route {
 public:
  std::string_view name() const override { return kRouteName; }

  std::vector<Candidate> candidates(const Problem& problem, int stage, std::span<const int64_t> dyn,
                                    int breadth) const override {
    if (problem.plan.stages[stage].kind != Stage::Map) return {};
    return find_candidates(problem, stage, dyn, breadth);
  }

  bool is_legal(const Problem& problem, int stage, const StageSchedule& schedule) const override {
    const std::optional<Knobs> knobs = read_knobs(schedule, problem.target);
    if (problem.plan.stages[stage].kind != Stage::Map || !knobs) return false;
    if (knobs->fuse == 0) return true;
    const std::optional<Fusion> fusion = find_fusion(problem.plan, stage, knobs->fuse);
    return fusion && fits_in_block(*fusion, problem.target, *knobs);
  }

  void lower(const Problem& problem, int stage, const StageSchedule& schedule,
             Executable& executable) const override {
    const Knobs knobs = read_knobs(schedule, problem.target).value();
    const std::vector<Pass> passes = passes_of(executable.program, problem.plan, stage, knobs);
    const bool releases =
        passes.size() == 1 && releases_first(problem, stage + knobs.fuse, executable.steps);
    for (const Pass& pass : passes) {
      Step step = make_step(problem, knobs, pass, releases, executable);
      step.stage = stage;
      executable.steps.push_back(std::move(step));
      if (pass.fusion) drop_locals(executable.program, *pass.fusion);
    }
  }

  int fused_stages(const StageSchedule& schedule) const override { return schedule.get("fuse"); }

  // Why the next stage is another launch. Before a product, the planner's note has said so.
  void explain(const Problem& problem, int stage, const StageSchedule& schedule,
               Notes& notes) const override {
    const Plan& plan = problem.plan;
    const int more = fused_stages(schedule) + 1;
    if (stage + more == std::ssize(plan.stages) || plan.stages[stage + more].kind != Stage::Map) {
      return;
    }
    std::string_view obstacle = "the schedule keeps them apart, though a greater `fuse` is legal";
    if (more > kMostFused) obstacle = "a launch does 16 stages at most";
    find_fusion(plan, stage, more, &obstacle);
    const language::Store& last = plan.stages[stage + more - 1].stores.front();
    const language::Store& next = plan.stages[stage + more].stores.front();
    notes.push_back({next.span, fmt::format("`{}` doesn't share the launch of `{}`, as {}",
                                            plan.program.tensors[next.tensor].name,
                                            plan.program.tensors[last.tensor].name, obstacle)});
  }
};

}  // namespace
}  // namespace map

const Route& map_route() {
  static const map::MapRoute route;
  return route;
}

}  // namespace isobit::codegen
