// The schedules of templates/device/loops/mma.cuh.

#include <cmath>

#include "codegen/dot/dot_route.h"
#include "codegen/dot/scaling.h"
#include "codegen/dot/tiling.h"
#include "codegen/overlap.h"
#include "codegen/plan/graph.h"
#include "support/arithmetic.h"

namespace isobit::codegen {
namespace dot {
namespace {

struct Knobs {
  int rows = 8;      // Of a tile, at most.
  int waves = 1;     // In a team, which has one tile.
  int slices = 1;    // Of 16 weight lines, for each wave.
  int depth = 64;    // Elements of k in one step.
  int buffers = 2;   // Steps that shared memory holds.
  int scan = 0;      // Blocks find their own rows, with no sort before.
  int prefetch = 0;  // L2 gets the weights while the launch before still runs.
  int combine = 0;   // Blocks also do the next stage.

  int threads() const { return waves * 32; }
  int lines() const { return waves * slices * 16; }
};

const KnobTable<Knobs> kKnobs("mma", {{"rows", &Knobs::rows, {8, 1, 2, 4, 16, 32, 64, 128}},
                                      {"waves", &Knobs::waves, {1, 2, 4, 8}},
                                      {"slices", &Knobs::slices, {1, 2, 4}},
                                      {"depth", &Knobs::depth, {64, 128, 256}},
                                      {"buffers", &Knobs::buffers, {2, 3, 4, 6, 8, 12, 16}},
                                      {"scan", &Knobs::scan, {0, 1}},
                                      {"prefetch", &Knobs::prefetch, {0, 1}},
                                      {"combine", &Knobs::combine, {0, 1}}});

struct Block {
  Block(const Gemm& gemm, const Knobs& knobs) : buffers(knobs.buffers), ahead(buffers - 1) {
    // A product with few steps keeps them all in shared memory, and needs no spare buffer.
    const int64_t depth = gemm.program.constant(gemm.depth).value_or(INT32_MAX);
    const int64_t steps = std::max<int64_t>(ceil_div(depth, knobs.depth), 1);
    if (steps <= buffers) buffers = ahead = static_cast<int>(steps);
    if (knobs.combine) teams = gemm.sinks.combine->run;
    const int row_bytes = knobs.depth * gemm.element_bytes();
    const int weight_bytes =
        gemm.computes_weights()
            ? gemm.streams.step_bytes(knobs.depth, knobs.lines() / gemm.dot_count())
            : knobs.lines() * row_bytes;
    const int team_bytes = buffers * (weight_bytes + knobs.rows * row_bytes) +
                           static_cast<int>(round_up(12 + 4 * knobs.rows, 16));
    shared_bytes = teams * (team_bytes + (knobs.combine ? knobs.lines() * 8 : 16));
  }

  int teams = 1;
  int buffers;
  int ahead;
  int shared_bytes;
};

// The weights' addresses must not depend on memory, and all of them must fit L2.
bool can_prefetch(const Gemm& gemm) {
  constexpr int64_t kMostBytes = 24 << 20;
  const language::Program& program = gemm.program;
  const int64_t depth = program.constant(gemm.depth).value_or(0);
  const int64_t lines = program.constant(gemm.columns).value_or(0) * gemm.dot_count();
  const auto is_gathered = [&](const Operand& weights) {
    return plan::reads_memory(program, program[weights.load].operands);
  };
  return gemm.problem.target.overlaps_launches() && gemm.grouping.is_dense() &&
         depth >= 16 / gemm.element_bytes() && lines > 0 &&
         lines <= kMostBytes / gemm.element_bytes() / depth && gemm.weights_are_aligned() &&
         std::ranges::none_of(gemm.weights, is_gathered);
}

// What is the same for all of a product's schedules, and slow to find.
struct Traits {
  explicit Traits(const Gemm& gemm)
      : scaling(gemm),
        may_prefetch(can_prefetch(gemm)),
        starts_cold(!gemm.grouping.is_dense() && !may_start_early(gemm.problem, gemm.stage)) {}

  Scaling scaling;
  bool may_prefetch;
  bool starts_cold;  // It can't know which weights to read until the launch before has ended.
};

// A thread's registers for the sums, and for a fold's totals and scales.
int sum_registers(const Gemm& gemm, const Scaling& scaling, const Knobs& knobs) {
  const int octets = static_cast<int>(ceil_div(knobs.rows, 8));
  const int sums = knobs.slices * octets * 4;
  if (!gemm.folds()) return sums;
  const auto columns =
      static_cast<int>(ceil_div(knobs.slices * 2 / gemm.dot_count(), ceil_div(scaling.columns, 8)));
  // A row's scales also take registers for their addresses.
  return 2 * sums + (2 * octets * 3 * scaling.row_bytes() + columns * scaling.column_bytes()) / 4;
}

bool fits(const Gemm& gemm, const Traits& traits, const Knobs& knobs) {
  const int pieces = knobs.depth * gemm.element_bytes() / 16;  // The swizzle needs eight.
  if (pieces < 8 || (knobs.prefetch && !traits.may_prefetch)) return false;
  if (knobs.combine && !(gemm.sinks.combine && knobs.scan && knobs.rows == 1 && knobs.waves == 1)) {
    return false;
  }
  const int sums = sum_registers(gemm, traits.scaling, knobs);
  const int lines = gemm.streams.all.empty() ? knobs.lines() : 0;
  const int pointers = (lines + knobs.rows) * pieces / knobs.threads();
  const bool is_aligned = gemm.input_is_aligned() && (lines == 0 || gemm.weights_are_aligned());
  return sums <= (is_aligned ? 128 : 64) && pointers <= (sums > 64 || !is_aligned ? 12 : 24) &&
         !(knobs.scan && gemm.grouping.is_dense()) &&
         Block(gemm, knobs).shared_bytes <= gemm.problem.target.shared_bytes;
}

// How many tiles a processor holds at once.
double resident_tiles(const Gemm& gemm, const Knobs& knobs, const Block& block) {
  const int by_memory = (gemm.problem.target.shared_bytes + kReservedSharedBytes) /
                        (block.shared_bytes + kReservedSharedBytes) * block.teams;
  const int by_registers = (knobs.rows * knobs.slices > 64 ? 256 : 640) / knobs.threads();
  return std::min(by_memory, by_registers);
}

// All of these are fitted to MoE layers on an H200. Times are in microseconds.
constexpr double kCacheShare = 0.75;  // Of L2's rate, that cp.async reaches.
constexpr double kMatrixCost = 1.3;   // Of a product by mma.sync, over one by wgmma.
constexpr double kWeightRows = 16;    // Reading a line of weights costs as much as these rows.
constexpr double kFormulaCost = 1.4;  // The waves that compute weights copy their codes too.
constexpr double kTileTime = 2.0;     // To find a tile and finish it.
constexpr double kStepTime = 0.05;    // Of a step's barrier.
constexpr double kWaveRate = 30'000;  // Elements of k by rows that a lone wave does, for a slice.
// Shares that are added to the time of the memory.
constexpr double kRereads = 0.2;  // A group has more than one tile of rows.
constexpr double kPauses = 0.12;  // Between the tiles of a processor that holds only one.
constexpr double kGaps = 0.3;     // With kBusyBytes in flight from each processor.
constexpr double kBusyBytes = 20'000;
constexpr double kStartBytes = 400;  // A block could read these in the time that it takes to start.
constexpr double kEndElements = 8;   // The end of a line costs as much as these.
constexpr double kSkewRows = 0.08;
constexpr double kColdSteps = 5;
// These two are fitted to dense products on an H100.
constexpr double kLoneWave = 1.03;
constexpr double kSecondOctet = 3;  // With over 8 rows, waves are slow to copy their own operands.

double estimate(const Gemm& gemm, const Traits& traits, const Traffic& traffic,
                const Knobs& knobs) {
  const Block block(gemm, knobs);
  const double across = std::ceil(traffic.columns * traffic.dots / knobs.lines());
  const double steps = std::ceil(traffic.depth / knobs.depth);
  const double tiles =
      across * traffic.over_groups([&](double rows) { return std::ceil(rows / knobs.rows); });
  const double tile_rows = traffic.rows * across / tiles;
  const double padded_rows =
      std::min(std::max(knobs.rows, 8) * 1.0, std::ceil(tile_rows / 16) * 16);
  const double resident = resident_tiles(gemm, knobs, block);
  const double per_processor = std::ceil(tiles / traffic.processors);

  // Each term is the time of the busiest processor.
  const double step_bytes =
      (knobs.lines() * traffic.weight_bytes + tile_rows * traffic.element_bytes) * knobs.depth;
  const double cache = per_processor * steps * step_bytes / (kCacheShare * kCacheBytes);
  const double weight_rows = kWeightRows + kFormulaCost * traffic.operations_at(knobs.depth) *
                                               kMatrixProducts / kLaneOperations;
  const double matrix = per_processor * steps * knobs.lines() * knobs.depth *
                        (padded_rows * (kMatrixCost + 1.0 / knobs.slices) + weight_rows) /
                        kMatrixProducts;
  const double step_time =
      std::max(kMemoryLatency / block.ahead,
               kStepTime + knobs.depth * knobs.slices * (padded_rows + weight_rows) / kWaveRate);
  const double latency = std::max(1.0, per_processor / resident) * (kTileTime + steps * step_time);

  const double rereads = tiles / across / traffic.groups - 1;
  // A processor's loads pause between tiles, unless it has others under way.
  const double pauses = per_processor > resident ? kPauses / (resident * resident) : 0;
  // Memory needs tens of kilobytes in flight from each processor to stay busy.
  const double in_flight = std::min(per_processor, resident) * block.ahead * step_bytes;
  const double gaps = kGaps * std::pow(kBusyBytes / in_flight, 2);
  // A block takes time to start, which shows if it has little to read.
  const double starts = kStartBytes / (block.teams * steps * step_bytes);
  const double memory = traffic.memory_time() *
                        short_pieces(gemm, traffic, knobs.depth, knobs.lines() / gemm.dot_count()) *
                        (1 + kRereads * std::min(rereads, 1.0) + pauses + gaps + starts +
                         1.0 / knobs.depth + kEndElements / traffic.depth);
  // Real routing is less even than this estimate's, which favours room for more rows.
  const double skew = traffic.rows > kRowsOfOneToken ? 1 + kSkewRows / knobs.rows : 1;
  // Shared memory that this step leaves free lets the next one begin its loads. A step that
  // starts with nothing in flight gains more by filling it with loads of its own, and by steps
  // small enough that multiplying starts early.
  const double crowding =
      traits.starts_cold ? 1 + kColdSteps / steps : std::min(per_processor / resident, 1.0);
  const double lone = traffic.is_dense && knobs.waves == 1 ? kLoneWave : 1;
  const double many = traffic.is_dense && traffic.rows > 8 ? kSecondOctet : 0;
  return overlapped(overlapped(memory, latency), overlapped(cache, matrix)) * skew * lone + many +
         traffic.grouping_time(knobs.scan) + crowding - (knobs.combine ? kLaunchTime : 0) -
         (knobs.prefetch ? kMemoryLatency : 0);
}

class MmaRoute : public DotRoute<Knobs> {
 public:
  MmaRoute() : DotRoute(kKnobs) {}

  int fused_stages(const StageSchedule& schedule) const override { return schedule.get("combine"); }

 private:
  bool runs_on(const Target& target) const override { return target.vendor == Vendor::Nvidia; }

  // Hopper's rule for e4m3 is wgmma's, which the dot of the widened codes doesn't follow.
  bool serves(const Gemm& gemm) const override {
    return gemm.dtype != DType::E4M3 || gemm.problem.target.unit != MatrixUnit::Hopper;
  }

  bool allows(const Gemm& gemm, const Knobs& knobs) const override {
    return fits(gemm, Traits(gemm), knobs);
  }

  std::vector<Candidate> offer(const Gemm& gemm, const Traffic& traffic,
                               Shortlist shortlist) const override {
    const Traits traits(gemm);
    kKnobs.for_each([&](const Knobs& knobs) {
      if (!fits(gemm, traits, knobs) || (knobs.scan && traffic.rows > kMostScannedRows)) return;
      if (knobs.rows > 4 * traffic.group_sizes.back() || knobs.rows >= 2 * traffic.rows) return;
      if (knobs.slices > 1 && traffic.typical_rows() < 8) return;
      const int buffers = Block(gemm, knobs).buffers;
      const int depth_class = gemm.computes_weights() ? (buffers + 1) / 4 : (buffers - 1) / 4;
      shortlist.offer(
          {knobs.lines(), knobs.depth, knobs.scan + knobs.prefetch, knobs.combine, depth_class},
          estimate(gemm, traits, traffic, knobs), [&] { return kKnobs.print(knobs); });
    });
    if (traffic.rows <= kRowsOfOneToken) return shortlist.cheapest(28);
    return shortlist.cheapest(traffic.typical_rows() > 16 ? 2 : gemm.computes_weights() ? 10 : 14);
  }

  void append_steps(const Gemm& gemm, const Knobs& knobs, Executable& executable) const override {
    const Block block(gemm, knobs);
    const Tiling tiling{.rows = knobs.rows,
                        .row_unit = std::min(knobs.rows, 16),
                        .columns = knobs.lines() / gemm.dot_count(),
                        .depth = knobs.depth,
                        .scan = knobs.scan != 0};
    ProductSource source(gemm);
    TemplateLaunch launch{.name = "mma",
                          .loop = {"MmaLoop", "loops/mma.cuh"},
                          .threads = knobs.threads() * block.teams,
                          .shared_bytes = block.shared_bytes};
    prepare_tiles(gemm, tiling, source, launch, executable);
    prepare_patches(gemm, knobs.threads(), 1, launch);
    launch.constant("kBuffers", block.buffers);
    launch.constant("kAhead", block.ahead);
    launch.flag("kPrefetches", knobs.prefetch != 0);
    launch.part("Atom", {"MmaAtom", "atoms/mma.cuh"});
    if (gemm.computes_weights()) {
      launch.part("WeightFeed", {"ComputedPatches", "feeds/computed_patches.cuh"});
      gemm.streams.describe(gemm, knobs.depth, tiling.columns, launch);
    } else {
      launch.part("WeightFeed", {"AsyncWeights", "feeds/async.cuh"});
    }
    launch.part("InputFeed", {"AsyncInputs", "feeds/async.cuh"});
    if (knobs.combine) {
      source.add_combine(*gemm.sinks.combine);
      launch.part("Sink", {"CombineSink", "sinks/combine.cuh"});
    } else {
      launch.part("Sink", {"StoreSink", "sinks/store.cuh"});
    }
    Step& step = executable.steps.emplace_back(make_step(gemm, launch, source));
    language::Program& program = executable.program;
    step.blocks = program.apply(language::Op::Div,
                                {most_tiles(gemm, tiling, program), program.integer(block.teams)});
  }
};

}  // namespace
}  // namespace dot

const Route& mma_route() {
  static const dot::MmaRoute route;
  return route;
}

}  // namespace isobit::codegen
