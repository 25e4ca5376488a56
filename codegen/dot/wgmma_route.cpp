// The schedules of templates/dot/wgmma.cuh.

#include <cmath>

#include "codegen/dot/knobs.h"
#include "codegen/dot/tiling.h"
#include "codegen/dot/traffic.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::codegen {
namespace dot {
namespace {

struct Knobs {
  int rows;       // Of a tile, at most.
  int unit;       // A tile's rows are rounded up to a multiple of this.
  int consumers;  // Warpgroups that multiply.
  int slices;     // Of 64 columns, for each consumer.
  int depth;      // Elements of k in one step.
  int cluster;    // Blocks that share their weights.
  int blocks;     // On each processor.
  int evict;      // Weights are the first to leave L2.
  int claim;      // Blocks claim tiles as they go, rather than take every nth.

  int threads() const { return (consumers + 1) * 128; }
  int columns() const { return consumers * slices * 64; }
};

const KnobTable<Knobs> kKnobs(
    "wgmma", {{"rows", &Knobs::rows, {128, 16, 32, 48, 64, 80, 96, 144, 160, 176, 256}},
              {"unit", &Knobs::unit, {16, 8}},
              {"consumers", &Knobs::consumers, {2, 1}},
              {"slices", &Knobs::slices, {1, 2}},
              {"depth", &Knobs::depth, {64, 128}},
              {"cluster", &Knobs::cluster, {1, 2}},
              {"blocks", &Knobs::blocks, {1, 2}},
              {"evict", &Knobs::evict, {0, 1}},
              {"claim", &Knobs::claim, {0, 1}}});

constexpr int kMostBuffers = 12;

// How a block divides its share of a processor's shared memory and registers.
struct Budget {
  Budget(const Gemm& gemm, int row_size, const Knobs& knobs) : plans(knobs.rows > 64 ? 3 : 4) {
    const int available = (gemm.problem.target.shared_bytes + kReservedSharedBytes) / knobs.blocks -
                          kReservedSharedBytes;
    const int buffer = (knobs.columns() * gemm.dot_count() + knobs.rows) * knobs.depth * 2 + 16;
    const int fixed = plans * (knobs.rows * (8 + row_size) + 56) + 16;
    buffers = std::min((available - fixed) / buffer, kMostBuffers);
    shared_bytes = fixed + buffers * buffer;

    // Consumers hold the sums, and the gathering waves an address for every eighth row.
    const int consumer_needs = knobs.slices * gemm.dot_count() * knobs.rows / 2 + 40;
    const int producer_needs = static_cast<int>(round_up(knobs.rows / 4 + 28, 8));
    const int even_share = 65536 / (knobs.threads() * knobs.blocks) / 8 * 8;
    if (consumer_needs + 24 > even_share && even_share <= 248) {
      producer_registers = producer_needs;
      consumer_registers =
          (even_share * (knobs.consumers + 1) - producer_registers) / knobs.consumers / 8 * 8;
    }
    fits = buffers >= 3 && consumer_needs <= std::max(even_share, consumer_registers);
  }

  int plans;
  int buffers = 0;
  int shared_bytes = 0;
  int producer_registers = 0;
  int consumer_registers = 0;  // 0 where all warpgroups keep an even share.
  bool fits = false;
};

// A view of one dot's weights as [group][column][k], if they are laid out as TMA needs.
std::optional<TensorMap> map_weights(const Gemm& gemm, const Operand& weights, int box_columns,
                                     language::Program& program) {
  const std::vector<NodeId> indices = program[weights.load].operands;
  const std::vector<NodeId> shape = program.tensors[weights.tensor].shape;
  if (!weights.aligned || !gemm.problem.layouts[weights.tensor].ordinary || gemm.groups == 0 ||
      gemm.group_axes.size() > 1 || indices.size() != gemm.group_axes.size() + 2) {
    return std::nullopt;
  }
  const bool is_grouped = !gemm.group_axes.empty();
  const int column_axis = is_grouped && gemm.group_axes[0] == 0 ? 1 : 0;
  // The positions that a variable takes on an axis, if they all exist.
  const auto walk = [&](int axis, VarId variable, int box) -> std::optional<TensorMap::Axis> {
    const auto line = as_progression(program, indices[axis], variable);
    if (!line || line->start < 0 || line->step < 1 || line->step > 1024) return std::nullopt;
    const NodeId extent = *program.variables[variable].extent;
    const int64_t count = program.constant(extent).value_or(0);
    const bool is_whole_axis = extent == shape[axis] && line->start == 0 && line->step == 1;
    const int64_t room = program.constant(shape[axis]).value_or(0) - line->start;
    if (!is_whole_axis && (count == 0 || (count - 1) * line->step >= room)) return std::nullopt;
    return TensorMap::Axis{axis, line->start, line->step, extent, box};
  };
  const auto k = walk(weights.k_axis, weights.k, 64);
  const auto column = walk(column_axis, gemm.column, box_columns);
  if (!k || !column) return std::nullopt;
  const TensorMap::Axis group{.axis = is_grouped ? gemm.group_axes[0] : column_axis,
                              .extent = program.integer(gemm.groups)};
  return TensorMap{weights.tensor, {*k, *column, group}};
}

bool can_lower(const Gemm& gemm) {
  language::Program copy = gemm.program;
  return gemm.input.aligned && copy.constant(gemm.depth).value_or(0) > 0 &&
         std::ranges::all_of(gemm.weights, [&](const Operand& weights) {
           return map_weights(gemm, weights, 64, copy).has_value();
         });
}

bool fits(const Gemm& gemm, int row_size, const Knobs& knobs) {
  return knobs.slices * gemm.dot_count() <= 2 && knobs.blocks * knobs.consumers <= 2 &&
         Budget(gemm, row_size, knobs).fits;
}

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
DEVICE void multiply_async<Format::{0}, {1}>(float* sums, u64 a, u64 b, bool accumulate) {{
  asm volatile(
      "{{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, %{7}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{1}k16.f32.{2}.{2} {{{3}}}, %{5}, %{6}, accumulate, 1, 1, 0, 0;\n}}"
      : {4}
      : "l"(a), "l"(b), "r"(int(accumulate)));
}}

)",
                     dtype == DType::F16 ? "F16" : "BF16", width, name_of(dtype), registers,
                     operands, count, count + 1, count + 2);
}

// The factors are fitted to MoE layers on an H200.
double estimate(const Gemm& gemm, const Traffic& traffic, int row_size, const Knobs& knobs) {
  const Budget budget(gemm, row_size, knobs);
  const double across = std::ceil(traffic.columns / knobs.columns());
  const double depth = std::ceil(traffic.depth / knobs.depth) * knobs.depth;
  const double lines = knobs.columns() * traffic.dots;
  const auto down = [&](double rows) {
    return std::ceil(rows / (knobs.rows * knobs.cluster)) * knobs.cluster;
  };
  const double tiles = across * traffic.over_groups(down);
  const double tile_rows = traffic.rows * across / tiles;
  const double width = across / tiles * traffic.over_groups([&](double rows) {
    // A narrow wgmma waits for shared memory to deliver the weights.
    return std::max(rows + (knobs.unit / 2.0 + 8) * down(rows), 56 * down(rows));
  });

  // The times of one tile on a processor that has no other.
  const double matrix = lines * depth * width / kMatrixProducts * (lines < 256 ? 1.2 : 1);
  const double cache = (lines / knobs.cluster + tile_rows) * depth * 2 / kCacheBytes;
  const double finish = (0.2 + tile_rows * lines * 6e-5) / knobs.blocks;
  const double latency = depth / knobs.depth * kMemoryLatency / (budget.buffers - 1) / knobs.blocks;
  const double tile = overlapped(overlapped(matrix, cache) + finish, latency);
  const double busy = std::max(tiles / traffic.processors + 0.5, 1.0) * tile;

  const double rereads = tiles / across / knobs.cluster / traffic.groups - 1;
  double memory = traffic.memory_time() * (1.01 + 0.1 * std::min(rereads, 1.0));
  // Weights that are read once stream faster if they don't push the rest out of L2.
  const bool reads_once = rereads < 0.1;
  if (reads_once != (knobs.evict != 0)) memory *= reads_once ? 1.12 : 1.3;
  // Claiming keeps the blocks that share weights in step, but a short tile has to wait for it.
  const double claiming = knobs.claim == 0 ? 1 : depth >= 512 ? 0.985 : 1.02;
  // Real routing is less even than this estimate's, which favours room for more rows.
  const double skew = 1 + 0.3 / knobs.rows;
  return overlapped(memory, busy) * claiming * skew + 3.0 + (gemm.is_dense() ? 0 : kSortTime);
}

class WgmmaRoute : public Route {
 public:
  std::string_view name() const override { return "wgmma"; }

  std::vector<Candidate> candidates(const Problem& problem, int stage, std::span<const int64_t> dyn,
                                    int breadth) const override {
    if (!serves(problem, stage)) return {};
    const Gemm gemm(problem, stage);
    if (!can_lower(gemm)) return {};
    const Traffic traffic(gemm, dyn);
    const int row_size = row_bytes(gemm);
    Shortlist shortlist(breadth);
    kKnobs.for_each([&](const Knobs& knobs) {
      if (!fits(gemm, row_size, knobs) || (knobs.claim && gemm.is_dense())) return;
      if (knobs.rows > 3 * traffic.group_sizes.back() + 16 ||
          knobs.unit != (knobs.rows > 64 ? 8 : 16))
        return;
      shortlist.offer({knobs.consumers, knobs.blocks, knobs.cluster, knobs.claim},
                      estimate(gemm, traffic, row_size, knobs),
                      [&] { return kKnobs.print(knobs); });
    });
    return shortlist.cheapest(traffic.typical_rows() < 2 ? 2 : 6);
  }

  bool is_legal(const Problem& problem, int stage, const StageSchedule& schedule) const override {
    const auto knobs = kKnobs.parse(schedule);
    if (!serves(problem, stage) || !knobs) return false;
    const Gemm gemm(problem, stage);
    return can_lower(gemm) && fits(gemm, row_bytes(gemm), *knobs);
  }

  void lower(const Problem& problem, int stage, const StageSchedule& schedule,
             Executable& executable) const override {
    const Gemm gemm(problem, stage);
    const Knobs knobs = *kKnobs.parse(schedule);
    const Tiling tiling{.rows = knobs.rows,
                        .row_unit = knobs.unit,
                        .columns = knobs.columns(),
                        .depth = knobs.depth};
    StageSource source(gemm);
    TemplateLaunch launch = describe_launch(gemm, knobs);
    prepare_tiles(gemm, tiling, source, launch, executable);
    source.add_method("const TensorMap* weight_map(int dot)",
                      fmt::format("dot == 0 ? {} : {}", source.arguments().tensor_map(0),
                                  source.arguments().tensor_map(gemm.dot_count() - 1)));

    language::Program& program = executable.program;
    Step& step = executable.steps.emplace_back(make_step(gemm, launch, source));
    for (const Operand& weights : gemm.weights) {
      step.tensor_maps.push_back(
          *map_weights(gemm, weights, knobs.columns() / knobs.cluster, program));
    }
    const int resident = std::max(problem.target.processors * knobs.blocks / knobs.cluster, 1);
    const NodeId clusters = program.apply(
        language::Op::Min, {most_tiles(gemm, tiling, program), program.integer(resident)});
    step.blocks = program.apply(language::Op::Mul, {clusters, program.integer(knobs.cluster)});
  }

 private:
  static bool serves(const Problem& problem, int stage) {
    return problem.target.unit == MatrixUnit::Hopper &&
           problem.plan.stages[stage].kind == Stage::Dot;
  }

  static TemplateLaunch describe_launch(const Gemm& gemm, const Knobs& knobs) {
    const Budget budget(gemm, row_bytes(gemm), knobs);
    TemplateLaunch launch{.name = "wgmma",
                          .threads = knobs.threads(),
                          .shared_bytes = budget.shared_bytes,
                          .cluster = knobs.cluster,
                          .resident_blocks = knobs.blocks,
                          .parts = {"tiles", "wgmma_shared", "wgmma_producers", "wgmma_consumers"},
                          .uses_hopper = true};
    std::string list;
    for (const int width : widths(knobs)) {
      launch.intrinsics += print_multiply(gemm.dtype, width);
      list += fmt::format("{}, ", width);
    }
    launch.constants += fmt::format("constexpr int kWidths[] = {{{}}};\n", list);
    launch.constant("kConsumers", knobs.consumers);
    launch.constant("kSlices", knobs.slices);
    launch.constant("kBuffers", budget.buffers);
    launch.constant("kPlans", budget.plans);
    launch.constant("kProducerRegisters", budget.producer_registers);
    launch.constant("kConsumerRegisters", budget.consumer_registers);
    launch.flag("kEvictWeights", knobs.evict != 0);
    launch.flag("kClaims", knobs.claim && !gemm.is_dense());
    launch.flag("kOutputAligned", gemm.output_is_aligned());
    return launch;
  }
};

}  // namespace
}  // namespace dot

const Route& wgmma_route() {
  static const dot::WgmmaRoute route;
  return route;
}

}  // namespace isobit::codegen
