// Lowers a stage to templates/device/loops/wgmma.cuh.

#include "codegen/dot/dot_route.h"
#include "codegen/dot/tensor_maps.h"
#include "codegen/dot/tiling.h"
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

// The one wgmma instruction of this width, with its weights in shared memory or in registers.
std::string print_multiply(DType dtype, int width, bool from_registers) {
  const int count = width / 2;
  const auto numbered = [](int first, int size) {
    std::string text;
    for (int i = 0; i < size; ++i) text += fmt::format("{}%{}", i ? ", " : "", first + i);
    return text;
  };
  std::string sums;
  for (int i = 0; i < count; ++i) sums += fmt::format("{}\"+f\"(sums[{}])", i ? ", " : "", i);
  const std::string_view transposes = from_registers ? ", 0" : size_of(dtype) == 2 ? ", 0, 0" : "";
  return fmt::format(
      R"(template <>
DEVICE void multiply_async<{format}, {width}>(float* sums, {type} a, u64 b, bool accumulate) {{
  asm volatile(
      "{{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, %{flag}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{width}k{k}.f32.{dtype}.{dtype} {{{registers}}}, {a}, %{b}, accumulate, 1, 1{transposes};\n}}"
      : {sums}
      : "l"(b), "r"(int(accumulate)), {weights});
}}

)",
      fmt::arg("format", format_name(dtype)), fmt::arg("width", width),
      fmt::arg("type", from_registers ? "const u32*" : "u64"), fmt::arg("flag", count + 1),
      fmt::arg("k", 32 / size_of(dtype)), fmt::arg("dtype", name_of(dtype)),
      fmt::arg("registers", numbered(0, count)),
      fmt::arg("a", from_registers ? "{" + numbered(count + 2, 4) + "}" : numbered(count + 2, 1)),
      fmt::arg("b", count), fmt::arg("transposes", transposes), fmt::arg("sums", sums),
      fmt::arg("weights",
               from_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))"));
}

Part input_feed_of(const Needs& needs, const Knobs& knobs) {
  if (needs.plain_loads) return {"PlainInputs", "feeds/plain.cuh"};
  if (knobs.box) return {"BoxedInputs", "feeds/boxed_inputs.cuh"};
  return {"GatheredInputs", "feeds/gathered.cuh"};
}

Part sink_of(const Gemm& gemm, const Knobs& knobs) {
  if (knobs.flip)
    return {knobs.quantize ? "FlippedQuantizeSink" : "FlippedSink", "sinks/flipped.cuh"};
  if (knobs.quantize) return {"QuantizeSink", "sinks/quantize.cuh"};
  if (knobs.spool) return {"SpoolSink", "sinks/spool.cuh"};
  if (gemm.output_is_aligned()) return {"StagedSink", "sinks/staged.cuh"};
  return {"ScatteredSink", "sinks/scattered.cuh"};
}

TemplateLaunch describe_launch(const Needs& needs, const Knobs& knobs) {
  const Gemm& gemm = needs.gemm;
  const Budget budget(needs, knobs);
  TemplateLaunch launch{.name = "wgmma",
                        .loop = {"WgmmaLoop", "loops/wgmma.cuh"},
                        .threads = knobs.threads(),
                        .shared_bytes = budget.shared_bytes,
                        .cluster = knobs.cluster,
                        .resident_blocks = knobs.blocks};
  launch.constant("kConsumers", knobs.consumers);
  launch.constant("kSlices", knobs.slices);
  launch.constant("kStrip", knobs.strip());
  launch.constant("kSpan", knobs.span);
  launch.constant("kBuffers", budget.buffers);
  launch.constant("kTickets", budget.tickets);
  launch.constant("kProducerRegisters", budget.producer_registers);
  launch.constant("kConsumerRegisters", budget.consumer_registers);
  launch.flag("kTakesTurns", knobs.turns != 0);
  launch.flag("kClaims", knobs.claim && !gemm.grouping.is_dense());

  if (knobs.flip) {
    launch.part("Atom", {"FlippedAtom", "atoms/flipped.cuh"});
    launch.constants("kWidths", std::vector{knobs.rows});
    launch.intrinsics = print_multiply(gemm.dtype, knobs.strip() / knobs.slices, false);
  } else {
    launch.part("Atom", {"WgmmaAtom", "atoms/wgmma.cuh"});
    launch.constants("kWidths", widths(knobs));
    for (const int width : widths(knobs)) {
      launch.intrinsics += print_multiply(gemm.dtype, width, gemm.computes_weights());
    }
  }

  if (gemm.computes_weights()) {
    launch.part("WeightFeed", {"ComputedStrips", "feeds/computed_strips.cuh"});
    launch.flag("kBulkCodes", gemm.streams.has_bulk_codes());
    gemm.streams.describe(gemm, knobs.depth, knobs.strip(), launch);
  } else if (needs.plain_loads) {
    launch.part("WeightFeed", {"PlainWeights", "feeds/plain.cuh"});
  } else {
    launch.part("WeightFeed", {"BoxedWeights", "feeds/boxes.cuh"});
  }
  launch.flag("kEvictsWeights", knobs.evict != 0);
  launch.part("InputFeed", input_feed_of(needs, knobs));
  launch.flag("kBoxesInputs", knobs.box != 0);

  if (gemm.folds()) {
    launch.part("Carry", knobs.flip ? Part{"FlippedFold", "carries/flipped_fold.cuh"}
                                    : Part{"StripFold", "carries/strip_fold.cuh"});
    launch.constant("kBatch", knobs.batch);
    launch.constant("kLegs", budget.legs);
    launch.constant("kLegSteps", needs.leg_steps);
    launch.constant("kPartsInFlight", budget.parts_in_flight);
    launch.constant("kHeldChunks", budget.held_chunks);
  } else if (gemm.computes_weights()) {
    launch.part("Carry", {"StripFormula", "carries/strip_formula.cuh"});
    launch.constant("kBatch", knobs.batch);
  } else {
    launch.part("Carry", {"StripDot", "carries/strip_dot.cuh"});
  }

  launch.part("Sink", sink_of(gemm, knobs));
  if (knobs.spool) launch.constant("kSpoolRows", budget.spool_rows);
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
                        .row_unit = knobs.row_unit(),
                        .apart_rows = knobs.apart_rows(),
                        .columns = knobs.span * knobs.strip(),
                        .depth = knobs.depth,
                        .scan = knobs.scan != 0};
    ProductSource source(gemm);
    TemplateLaunch launch = describe_launch(needs, knobs);
    prepare_tiles(gemm, tiling, source, launch, executable);

    if (knobs.quantize) source.add_quantizer(*gemm.sinks.quantizer);

    language::Program& program = executable.program;
    std::vector<TensorMap> maps;
    if (!needs.plain_loads && !gemm.computes_weights()) {
      for (const Operand& weights : gemm.weights) {
        maps.push_back(*map_weights(gemm, weights, knobs.strip() / knobs.cluster, program));
      }
      const std::string first = source.arguments().tensor_map(0);
      const std::string last = source.arguments().tensor_map(gemm.dot_count() - 1);
      source.add_method("const TensorMap* weight_map(int dot)",
                        fmt::format("dot == 0 ? {} : {}", first, last));
    }
    if (knobs.box) {
      source.add_method("const TensorMap* input_map()",
                        source.arguments().tensor_map(static_cast<int>(maps.size())));
      maps.push_back(*map_input(gemm, knobs.rows, program));
    }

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
