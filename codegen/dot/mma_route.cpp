// The schedules of templates/dot/mma.cuh.

#include <cmath>

#include "codegen/dot/dot_route.h"
#include "codegen/dot/scaling.h"
#include "codegen/dot/tiling.h"
#include "support/arithmetic.h"

namespace isobit::codegen {
namespace dot {
namespace {

struct Knobs {
  int rows;      // Of a tile, at most.
  int waves;     // In a team, which has one tile.
  int slices;    // Of 16 weight lines, for each wave.
  int depth;     // Elements of k in one step.
  int buffers;   // Steps that shared memory holds.
  int scan;      // Blocks find their own rows, with no sort before.
  int prefetch;  // L2 gets the weights while the launch before still runs.
  int combine;   // Blocks also do the next stage.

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

constexpr int kRowsOfOneToken = 10;  // At most, in today's models.

struct Block {
  Block(const Gemm& gemm, const Knobs& knobs) : buffers(knobs.buffers), ahead(buffers - 1) {
    // A product with few steps keeps them all in shared memory, and needs no spare buffer.
    const int64_t depth = gemm.program.constant(gemm.depth).value_or(INT32_MAX);
    const int64_t steps = std::max<int64_t>(ceil_div(depth, knobs.depth), 1);
    if (steps <= buffers) buffers = ahead = static_cast<int>(steps);
    if (knobs.combine) teams = gemm.combine->run;
    const int team_bytes =
        buffers * (knobs.lines() + knobs.rows) * knobs.depth * gemm.element_bytes() +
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
    return reads_memory(program, program[weights.load].operands);
  };
  return gemm.problem.target.overlaps_launches() && gemm.is_dense() &&
         depth >= 16 / gemm.element_bytes() && lines > 0 &&
         lines <= kMostBytes / gemm.element_bytes() / depth && gemm.weights_are_aligned() &&
         std::ranges::none_of(gemm.weights, is_gathered);
}

// What is the same for all of a product's schedules, and slow to find.
struct Traits {
  explicit Traits(const Gemm& gemm)
      : scaling(gemm),
        may_prefetch(can_prefetch(gemm)),
        starts_cold(!gemm.is_dense() && !gemm.may_start_early()) {}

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
  if (knobs.combine && !(gemm.combine && knobs.scan && knobs.rows == 1 && knobs.waves == 1)) {
    return false;
  }
  const int sums = sum_registers(gemm, traits.scaling, knobs);
  const int pointers = (knobs.lines() + knobs.rows) * pieces / knobs.threads();
  const bool is_aligned = gemm.input.aligned && gemm.weights_are_aligned();
  return sums <= (is_aligned ? 128 : 64) && pointers <= (sums > 64 || !is_aligned ? 12 : 24) &&
         !(knobs.scan && gemm.is_dense()) &&
         Block(gemm, knobs).shared_bytes <= gemm.problem.target.shared_bytes;
}

// How many tiles a processor holds at once.
double resident_tiles(const Gemm& gemm, const Knobs& knobs, const Block& block) {
  const int by_memory = (gemm.problem.target.shared_bytes + kReservedSharedBytes) /
                        (block.shared_bytes + kReservedSharedBytes) * block.teams;
  const int by_registers = (knobs.rows * knobs.slices > 64 ? 256 : 640) / knobs.threads();
  return std::min(by_memory, by_registers);
}

// The factors are fitted to MoE layers on an H200.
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
  const double step_bytes = (knobs.lines() + tile_rows) * knobs.depth * gemm.element_bytes();
  const double cache = per_processor * steps * step_bytes / (0.75 * kCacheBytes);
  const double matrix = per_processor * steps * knobs.lines() * knobs.depth *
                        (padded_rows * (1.3 + 1.0 / knobs.slices) + 16) / kMatrixProducts;
  const double step_time =
      std::max(kMemoryLatency / block.ahead,
               0.05 + knobs.depth * knobs.slices * (padded_rows + 16) / 30'000);
  const double latency = std::max(1.0, per_processor / resident) * (2.0 + steps * step_time);

  const double rereads = tiles / across / traffic.groups - 1;
  // A processor's loads pause between tiles, unless it has others under way.
  const double pauses = per_processor > resident ? 0.12 / (resident * resident) : 0;
  // Memory needs tens of kilobytes in flight from each processor to stay busy.
  const double in_flight = std::min(per_processor, resident) * block.ahead * step_bytes;
  const double gaps = 0.3 * std::pow(20'000 / in_flight, 2);
  // A block takes time to start, which shows if it has little to read.
  const double starts = 400 / (block.teams * steps * step_bytes);
  const double memory = traffic.memory_time() * (1 + 0.2 * std::min(rereads, 1.0) + pauses + gaps +
                                                 starts + 1.0 / knobs.depth + 8 / traffic.depth);
  const double grouping = knobs.scan ? traffic.rows / 40 : gemm.is_dense() ? 0 : kSortTime;
  // Real routing is less even than this estimate's, which favours room for more rows.
  const double skew = traffic.rows > kRowsOfOneToken ? 1 + 0.08 / knobs.rows : 1;
  // Shared memory that this step leaves free lets the next one begin its loads. A step that
  // starts with nothing in flight gains more by filling it with loads of its own, and by steps
  // small enough that multiplying starts early.
  const double crowding =
      traits.starts_cold ? 1 + 5 / steps : std::min(per_processor / resident, 1.0);
  return overlapped(overlapped(memory, latency), overlapped(cache, matrix)) * skew + grouping +
         crowding - (knobs.combine ? kLaunchTime : 0) - (knobs.prefetch ? kMemoryLatency : 0);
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
      const int depth_class = (Block(gemm, knobs).buffers - 1) / 4;
      shortlist.offer(
          {knobs.lines(), knobs.depth, knobs.scan + knobs.prefetch, knobs.combine, depth_class},
          estimate(gemm, traits, traffic, knobs), [&] { return kKnobs.print(knobs); });
    });
    if (traffic.rows <= kRowsOfOneToken) return shortlist.cheapest(28);
    return shortlist.cheapest(traffic.typical_rows() > 16 ? 2 : 14);
  }

  void append_steps(const Gemm& gemm, const Knobs& knobs, Executable& executable) const override {
    const Block block(gemm, knobs);
    const Tiling tiling{.rows = knobs.rows,
                        .row_unit = std::min(knobs.rows, 16),
                        .columns = knobs.lines() / gemm.dot_count(),
                        .depth = knobs.depth,
                        .scan = knobs.scan != 0};
    StageSource source(gemm);
    TemplateLaunch launch{.name = "mma",
                          .threads = knobs.threads() * block.teams,
                          .shared_bytes = block.shared_bytes,
                          .parts = {"tiles", "runs"}};
    prepare_tiles(gemm, tiling, source, launch, executable);
    if (knobs.combine) {
      source.add_combine(*gemm.combine);
    } else {
      source.add_method("void combine(int, int, const Output*)", "");
    }
    launch.flag("kPrefetches", knobs.prefetch != 0);
    launch.flag("kCombines", knobs.combine != 0);
    launch.constant("kTeams", block.teams);
    launch.constant("kSlices", knobs.slices);
    launch.constant("kBuffers", block.buffers);
    launch.constant("kAhead", block.ahead);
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
