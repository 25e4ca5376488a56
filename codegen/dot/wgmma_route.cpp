// Lowers a stage to templates/dot/wgmma.cuh.

#include "codegen/dot/dot_route.h"
#include "codegen/dot/tiling.h"
#include "codegen/dot/weight_map.h"
#include "codegen/dot/wgmma_schedule.h"
#include "support/error.h"

namespace isobit::codegen {
namespace dot::wgmma {
namespace {

// Each width is a copy of the main loop. Tiles of a split group are over half full, so the narrow
// widths can be few.
std::vector<int> widths(const Knobs& knobs) {
  std::vector<int> result;
  for (int width = knobs.unit; width <= knobs.rows; width += knobs.unit) {
    if (2 * width > knobs.rows || width % (4 * knobs.unit) == 0 || width == 16)
      result.push_back(width);
  }
  return result;
}

// The one wgmma instruction of this width.
std::string print_multiply(DType dtype, int width) {
  const int count = width / 2;
  std::string registers;
  std::string operands;
  for (int i = 0; i < count; ++i) {
    registers += fmt::format("{}%{}", i ? ", " : "", i);
    operands += fmt::format("{}\"+f\"(sums[{}])", i ? ", " : "", i);
  }
  return fmt::format(R"(template <>
DEVICE void multiply_async<{0}, {1}>(float* sums, u64 a, u64 b, bool accumulate) {{
  asm volatile(
      "{{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, %{7}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{1}k{8}.f32.{2}.{2} {{{3}}}, %{5}, %{6}, accumulate, 1, 1{9};\n}}"
      : {4}
      : "l"(a), "l"(b), "r"(int(accumulate)));
}}

)",
                     format_name(dtype), width, name_of(dtype), registers, operands, count,
                     count + 1, count + 2, 32 / size_of(dtype),
                     size_of(dtype) == 2 ? ", 0, 0" : "");
}

TemplateLaunch describe_launch(const Needs& needs, const Knobs& knobs) {
  const Gemm& gemm = needs.gemm;
  const Budget budget(needs, knobs);
  TemplateLaunch launch{
      .name = "wgmma",
      .threads = knobs.threads(),
      .shared_bytes = budget.shared_bytes,
      .cluster = knobs.cluster,
      .resident_blocks = knobs.blocks,
      .parts = {"tiles", "wgmma_shared", "wgmma_planner", "wgmma_producers", "wgmma_spool",
                "wgmma_quantizer", "wgmma_epilogue", "wgmma_consumers"},
      .uses_hopper = true};
  std::string list;
  for (const int width : widths(knobs)) {
    launch.intrinsics += print_multiply(gemm.dtype, width);
    list += fmt::format("{}, ", width);
  }
  launch.constants += fmt::format("constexpr int kWidths[] = {{{}}};\n", list);
  launch.constant("kConsumers", knobs.consumers);
  launch.constant("kSlices", knobs.slices);
  launch.constant("kBatch", knobs.batch);
  launch.constant("kSpan", knobs.span);
  launch.constant("kBuffers", budget.buffers);
  launch.constant("kPlans", budget.plans);
  launch.constant("kLegs", budget.legs);
  launch.constant("kLegSteps", needs.leg_steps);
  launch.constant("kSpoolRows", budget.spool_rows);
  launch.constant("kPartsInFlight", budget.parts_in_flight);
  launch.constant("kHeldChunks", budget.held_chunks);
  launch.constant("kProducerRegisters", budget.producer_registers);
  launch.constant("kConsumerRegisters", budget.consumer_registers);
  launch.flag("kQuantizes", knobs.quantize != 0);
  launch.flag("kPlainLoads", needs.plain_loads);
  launch.flag("kEvictWeights", knobs.evict != 0);
  launch.flag("kClaims", knobs.claim && !gemm.is_dense());
  launch.flag("kOutputAligned", gemm.output_is_aligned());
  return launch;
}

class WgmmaRoute : public DotRoute<Knobs> {
 public:
  WgmmaRoute() : DotRoute(knob_table()) {}

  int fused_stages(const StageSchedule& schedule) const override {
    return schedule.get("quantize");
  }

 private:
  bool runs_on(const Target& target) const override { return target.unit == MatrixUnit::Hopper; }

  // No other loop has wgmma's bits for e4m3, and the other is faster on plain loads.
  bool serves(const Gemm& gemm) const override {
    return gemm.dtype == DType::E4M3 ||
           (gemm.element_bytes() == 2 && can_copy_asynchronously(gemm));
  }

  bool allows(const Gemm& gemm, const Knobs& knobs) const override {
    return wgmma::is_legal(Needs(gemm), knobs);
  }

  std::vector<Candidate> offer(const Gemm& gemm, const Traffic& traffic,
                               Shortlist shortlist) const override {
    std::vector<Candidate> candidates = promising(Needs(gemm), traffic, std::move(shortlist));
    if (candidates.empty() && gemm.dtype == DType::E4M3) {
      fail_at(*gemm.program.source, gemm.program[gemm.products[0]].span,
              "on this matrix unit, a block of an e4m3 fold and its scales must fit shared memory",
              "use blocks of at most 512 terms");
    }
    return candidates;
  }

  void append_steps(const Gemm& gemm, const Knobs& knobs, Executable& executable) const override {
    const Needs needs(gemm);
    const Tiling tiling{.rows = knobs.rows,
                        .row_unit = knobs.unit,
                        .apart_rows = knobs.apart_rows(),
                        .columns = knobs.span * knobs.strip(),
                        .depth = knobs.depth,
                        .scan = knobs.scan != 0};
    StageSource source(gemm);
    TemplateLaunch launch = describe_launch(needs, knobs);
    prepare_tiles(gemm, tiling, source, launch, executable);

    if (knobs.quantize) source.add_quantizer(*needs.quantizer);

    language::Program& program = executable.program;
    std::vector<TensorMap> maps;
    std::string map = "nullptr";
    if (!needs.plain_loads) {
      for (const Operand& weights : gemm.weights) {
        maps.push_back(*map_weights(gemm, weights, knobs.strip() / knobs.cluster, program));
      }
      map = "dot == 0 ? " + source.arguments().tensor_map(0);
      map += " : " + source.arguments().tensor_map(gemm.dot_count() - 1);
    }
    source.add_method("const TensorMap* weight_map(int dot)", map);

    Step& step = executable.steps.emplace_back(make_step(gemm, launch, source));
    step.tensor_maps = std::move(maps);
    const int resident = std::max(gemm.problem.target.processors * knobs.blocks / knobs.cluster, 1);
    const NodeId clusters = program.apply(
        language::Op::Min, {most_tiles(gemm, tiling, program), program.integer(resident)});
    step.blocks = program.apply(language::Op::Mul, {clusters, program.integer(knobs.cluster)});
  }
};

}  // namespace
}  // namespace dot::wgmma

const Route& wgmma_route() {
  static const dot::wgmma::WgmmaRoute route;
  return route;
}

}  // namespace isobit::codegen
