// The schedules of templates/device/loops/mfma.cuh. The model's rates are from AMD's data sheets.

#include <cmath>

#include "codegen/dot/dot_route.h"
#include "codegen/dot/scaling.h"
#include "codegen/dot/tiling.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::codegen {
namespace dot {
namespace {

struct Knobs {
  int rows = 16;      // Of a tile, at most.
  int waves = 4;      // In a block.
  int row_waves = 1;  // How many of them share the rows. The rest share the columns.
  int slices = 1;     // Of 16 columns, for each wave.
  int depth = 64;     // Elements of k in one step.
  int buffers = 2;    // Steps that shared memory holds.
  int scan = 0;       // Blocks find their own rows, with no sort before.

  int threads() const { return waves * 64; }
  int columns() const { return waves / row_waves * slices * 16; }
  int row_slices() const { return rows / row_waves / 16; }
};

const KnobTable<Knobs> kKnobs("mfma", {{"rows", &Knobs::rows, {16, 32, 64, 128, 256}},
                                       {"waves", &Knobs::waves, {4, 1, 2, 8}},
                                       {"row_waves", &Knobs::row_waves, {1, 2, 4}},
                                       {"slices", &Knobs::slices, {1, 2, 4}},
                                       {"depth", &Knobs::depth, {64, 128, 256}},
                                       {"buffers", &Knobs::buffers, {2, 1}},
                                       {"scan", &Knobs::scan, {0, 1}}});

// Each of a processor's four SIMDs has this many registers for a lane of all its waves.
constexpr int kRegisters = 512;
// With room for two waves, the compiler keeps sums in plain registers, and doesn't copy them about.
constexpr int kWavesPerSimd = 2;

// What a block takes of its processor.
struct Budget {
  Budget(const Gemm& gemm, const Scaling& scaling, const Knobs& knobs)
      : lines(knobs.columns() * gemm.dot_count()),
        shared_bytes(knobs.buffers * (lines + knobs.rows) * knobs.depth * 2),
        sums(knobs.row_slices() * knobs.slices * gemm.dot_count() * (gemm.folds() ? 8 : 4)) {
    const int bytes = gemm.element_bytes();
    // A piece that is read element by element takes a register for each, and its tests.
    const auto fetched = [&](int count, bool aligned) {
      return ceil_div(count * 4 * bytes, knobs.threads()) *
             (2 + knobs.depth / 64 * (aligned ? 4 : 24 / bytes));
    };
    // Scales also take registers for their addresses.
    const int64_t columns =
        ceil_div(knobs.slices, ceil_div(scaling.columns, 16)) * ceil_div(4, scaling.columns);
    const int64_t scales =
        3 * (knobs.row_slices() * scaling.row_bytes() + columns * scaling.column_bytes()) / 4;
    registers = static_cast<int>(sums + fetched(lines, gemm.weights_are_aligned()) +
                                 fetched(knobs.rows, gemm.input_is_aligned()) +
                                 (gemm.folds() ? scales : 0) + 64);
  }

  int lines;
  int shared_bytes;
  int sums;  // With a fold's totals.
  int registers = 0;
};

bool fits(const Gemm& gemm, const Scaling& scaling, const Knobs& knobs) {
  if (knobs.row_waves > knobs.waves || knobs.row_slices() == 0) return false;
  const Budget budget(gemm, scaling, knobs);
  return budget.sums <= 128 && budget.registers <= kRegisters / kWavesPerSimd &&
         budget.shared_bytes <= gemm.problem.target.shared_bytes &&
         !(knobs.scan && gemm.grouping.is_dense());
}

double estimate(const Gemm& gemm, const Scaling& scaling, const Traffic& traffic,
                const Knobs& knobs) {
  // For one processor and one microsecond.
  const double products = gemm.problem.target.unit == MatrixUnit::Cdna3 ? 2.1e6 : 0.87e6;
  constexpr double kLdsBytes = 240'000;

  const Budget budget(gemm, scaling, knobs);
  const double across = std::ceil(traffic.columns / knobs.columns());
  const double steps = std::ceil(traffic.depth / knobs.depth);
  const double tiles =
      across * traffic.over_groups([&](double rows) { return std::ceil(rows / knobs.rows); });
  const double tile_rows = traffic.rows * across / tiles;
  const double per_processor = std::ceil(tiles / traffic.processors);
  const int64_t by_memory = gemm.problem.target.shared_bytes / budget.shared_bytes;
  const double resident = std::min(
      {1.0 * by_memory, 1.0 * std::max(4 * (kRegisters / budget.registers) / knobs.waves, 1),
       per_processor});

  // Each term is the time of the busiest processor.
  const double elements = per_processor * steps * knobs.depth;
  const double busy_simds = std::min(resident * knobs.waves, 4.0) / 4;
  const double matrix = elements * budget.lines * knobs.rows / (products * busy_simds);
  const double cache = elements * (budget.lines + tile_rows) * gemm.element_bytes() / kCacheBytes;
  const int64_t lds_lines = 2 * (budget.lines + knobs.rows) + budget.lines * knobs.row_waves +
                            knobs.rows * knobs.waves / knobs.row_waves;
  const double lds = elements * lds_lines * 2 / kLdsBytes;
  const double step_time = kMemoryLatency + (knobs.buffers == 1 ? 0.1 : 0);
  const double latency = per_processor / resident * (2.0 + steps * step_time);
  return overlapped(overlapped(traffic.memory_time(), latency),
                    overlapped(overlapped(cache, lds), matrix)) +
         traffic.grouping_time(knobs.scan);
}

// HIP counts a launch's threads in 32 bits.
void require_launchable(const Step& step, language::Program& program) {
  const int64_t most = UINT32_MAX / step.threads;
  program.requirements.push_back(
      {program.apply(language::Op::LessEqual, {step.blocks, program.integer(most)}),
       fmt::format("a dot has at most {} tiles", most)});
}

class MfmaRoute : public DotRoute<Knobs> {
 public:
  MfmaRoute() : DotRoute(kKnobs) {}

 private:
  bool runs_on(const Target& target) const override { return target.vendor == Vendor::Amd; }

  bool allows(const Gemm& gemm, const Knobs& knobs) const override {
    return fits(gemm, Scaling(gemm), knobs);
  }

  std::vector<Candidate> offer(const Gemm& gemm, const Traffic& traffic,
                               Shortlist shortlist) const override {
    const Scaling scaling(gemm);
    int kind = 0;
    kKnobs.for_each([&](const Knobs& knobs) {
      if (!fits(gemm, scaling, knobs) || (knobs.scan && traffic.rows > kMostScannedRows)) return;
      if (knobs.rows > 2 * traffic.group_sizes.back() + 16) return;
      shortlist.offer({kind++}, estimate(gemm, scaling, traffic, knobs),
                      [&] { return kKnobs.print(knobs); });
    });
    // The model has met no hardware, so each schedule is its own kind, and the tuner gets many.
    return shortlist.cheapest(32);
  }

  void append_steps(const Gemm& gemm, const Knobs& knobs, Executable& executable) const override {
    const Tiling tiling{.rows = knobs.rows,
                        .row_unit = 16,
                        .columns = knobs.columns(),
                        .depth = knobs.depth,
                        .scan = knobs.scan != 0};
    ProductSource source(gemm);
    TemplateLaunch launch{.name = "mfma",
                          .loop = {"MfmaLoop", "loops/mfma.cuh"},
                          .threads = knobs.threads(),
                          .shared_bytes = Budget(gemm, Scaling(gemm), knobs).shared_bytes,
                          // HIP reads the second launch bound as waves on a SIMD.
                          .resident_blocks = kWavesPerSimd};
    prepare_tiles(gemm, tiling, source, launch, executable);
    prepare_patches(gemm, knobs.threads(), knobs.row_waves, launch);
    launch.constant("kBuffers", knobs.buffers);
    launch.part("Atom", {"MfmaAtom", "atoms/mfma.cuh"});
    launch.part("WeightFeed", {gemm.computes_weights() ? "RelayedFormula" : "RelayedWeights",
                               "feeds/relayed.cuh"});
    launch.part("InputFeed", {"RelayedInputs", "feeds/relayed.cuh"});
    launch.part("Sink", {"StoreSink", "sinks/store.cuh"});
    Step& step = executable.steps.emplace_back(make_step(gemm, launch, source));
    step.blocks = most_tiles(gemm, tiling, executable.program);
    require_launchable(step, executable.program);
  }
};

}  // namespace
}  // namespace dot

const Route& mfma_route() {
  static const dot::MfmaRoute route;
  return route;
}

}  // namespace isobit::codegen
