// Ranks the schedules of templates/dot/wgmma.cuh. The factors are fitted to MoE layers on an H100.

#include <cmath>

#include "codegen/dot/wgmma_schedule.h"

namespace isobit::codegen::dot::wgmma {
namespace {

constexpr double kManyRows = 100;  // Of a group.
// Microseconds.
constexpr double kPlanTime = 2.0;
constexpr double kFoldTime = 0.25;
constexpr double kMapTime = 1.5;

class Model {
 public:
  Model(const Needs& needs, const Traffic& traffic, const Knobs& knobs)
      : gemm_(needs.gemm), traffic_(traffic), knobs_(knobs), budget_(needs, knobs) {}

  double time() const {
    // Claiming keeps the blocks that share weights in step, but a short tile has to wait for it.
    const double claiming = knobs_.claim == 0 ? 1 : steps_ * span_ >= 8 ? 0.985 : 1.02;
    // Real routing is less even than this estimate's, which favours room for more rows. But a
    // fold loads scales for all of them.
    const double skew = 1 + 0.3 / knobs_.rows + (gemm_.folds() ? 3e-5 * knobs_.rows : 0);
    // Two steps at a time do no harm, and more only help a long walk along k.
    const double batching = knobs_.batch == 2 ? 0.999 : 1;
    const double busy = std::max(strips_ / traffic_.processors + 0.5 * span_, span_) * strip_time();
    const double grouping = knobs_.scan ? traffic_.rows / 40 : gemm_.is_dense() ? 0 : kSortTime;
    const double quantizing =
        kMapTime + traffic_.rows * traffic_.columns * 4 / (kMemoryBytes * traffic_.processors);
    return overlapped(memory_time(), busy) * claiming * skew * batching + 3.0 + grouping -
           (knobs_.quantize ? quantizing : 0);
  }

 private:
  // As if a cluster always shared its weights. Taking columns apart is seldom slower.
  double tiles_down(double rows) const {
    return std::ceil(rows / (knobs_.rows * knobs_.cluster)) * knobs_.cluster;
  }

  // The share of a tile's strips that gather their rows.
  double gathered() const {
    const double laps = budget_.buffers / steps_;
    return laps == std::floor(laps) ? std::min(laps / span_, 1.0) : 1;
  }

  double matrix_time() const {
    const double width = across_ / strips_ * traffic_.over_groups([&](double size) {
      // A narrow wgmma waits for shared memory to deliver the weights.
      const double tiles = tiles_down(size);
      if (gemm_.folds()) return size + 64 * tiles;
      return std::max(size + (knobs_.unit / 2.0 + 8) * tiles, 56 * tiles);
    });
    const double time =
        lines_ * line_bytes_ * width / 2 / kMatrixProducts * (lines_ < 256 ? 1.35 : 1);
    if (!gemm_.folds()) return time;
    // The rows' scales compete with the operands for shared memory.
    const bool rereads_scales = budget_.held_chunks == 1 && knobs_.rows > 16;
    return time * (knobs_.consumers * knobs_.blocks == 1 ? 1.3 : rereads_scales ? 1.0 : 0.9);
  }

  // What one strip adds to the time of its processor, whose blocks hide each other's waits.
  double strip_time() const {
    const double blocks =
        std::clamp<double>(strips_ / span_ / traffic_.processors, 1, knobs_.blocks);
    const double cache = (lines_ / knobs_.cluster + rows_ * gathered()) * line_bytes_ / kCacheBytes;
    const double finish = (0.2 + rows_ * lines_ * 6e-5) * (knobs_.spool      ? 0.95
                                                           : knobs_.quantize ? 3
                                                                             : 1);
    // A fold waits for each batch of steps before it starts the next.
    const double turn = gemm_.folds() ? kFoldTime / knobs_.batch : 0;
    const double latency =
        steps_ * std::max(kMemoryLatency / (budget_.buffers - knobs_.batch), turn);
    return overlapped(overlapped(matrix_time(), cache) + finish / blocks,
                      overlapped(latency, kPlanTime / span_) / blocks) *
           (budget_.buffers < 4 ? 1.1 : 1);
  }

  double memory_time() const {
    const double rereads = strips_ / across_ / knobs_.cluster / traffic_.groups - 1;
    // Rows that end within a step are slow to gather.
    const double gathering = 1e-4 * rows_ + (steps_ * knobs_.depth > traffic_.depth ? 0.06 : 0);
    // A short ring streams less well, and so do two blocks that are on a long k.
    const double gaps =
        (budget_.buffers < 4 ? 0.05 : 0) + (knobs_.blocks > 1 && steps_ > 16 ? 0.02 : 0);
    const double time = traffic_.memory_time() *
                        (1.01 + 0.1 * std::min(rereads, 1.0) + gathering * gathered() + gaps);
    // Weights that are read once stream faster if they don't push the rest out of L2, unless the
    // rows are so many that they don't stay there anyway.
    if (rereads >= 0.1) return time * (knobs_.evict ? 1.3 : 1);
    if (traffic_.typical_rows() > kManyRows) return time * (knobs_.evict ? 1.01 : 1);
    return time * (knobs_.evict ? 1 : 1.12);
  }

  const Gemm& gemm_;
  const Traffic& traffic_;
  const Knobs& knobs_;
  const Budget budget_;
  const double across_ = std::ceil(traffic_.columns / knobs_.strip());
  const double strips_ =
      across_ * traffic_.over_groups([this](double rows) { return tiles_down(rows); });
  const double span_ = across_ / std::ceil(across_ / knobs_.span);
  // Of a typical strip.
  const double rows_ = traffic_.rows * across_ / strips_;
  const double lines_ = knobs_.strip() * traffic_.dots;
  const double steps_ = std::ceil(traffic_.depth / knobs_.depth);
  const double line_bytes_ = steps_ * knobs_.depth * traffic_.element_bytes;
};

// It is also asked while the later knobs are still 0.
bool is_sensible(const Needs& needs, const Traffic& traffic, const Knobs& knobs) {
  const Gemm& gemm = needs.gemm;
  const bool is_short = traffic.depth * gemm.element_bytes() <= 1024;
  if (knobs.rows > 3 * traffic.group_sizes.back() + 16) return false;
  if (knobs.depth && !is_legal_depth(gemm, knobs.depth)) return false;
  if (knobs.spool > 32 || (knobs.spool && (!is_short || knobs.rows > 64))) return false;
  if (knobs.batch > 1 && (!gemm.folds() || knobs.rows > 32)) return false;
  if (knobs.unit && knobs.unit != (knobs.rows > 64 ? 8 : 16)) return false;
  if (knobs.scan && traffic.rows > kMostScannedRows) return false;
  if (knobs.cluster > 1 && traffic.group_sizes.back() <= 8) return false;
  if (knobs.claim && gemm.is_dense()) return false;
  return knobs.span <= 1 || (is_short && knobs.span * knobs.strip() < 2 * traffic.columns);
}

}  // namespace

std::vector<Candidate> promising(const Needs& needs, const Traffic& traffic, Shortlist shortlist) {
  const auto is_wanted = [&](const Knobs& knobs) { return is_sensible(needs, traffic, knobs); };
  knob_table().for_each_where(is_wanted, [&](const Knobs& knobs) {
    if (!is_legal(needs, knobs)) return;
    shortlist.offer({knobs.consumers * knobs.blocks, knobs.strip(), knobs.cluster,
                     knobs.claim + 2 * knobs.scan, knobs.quantize, knobs.span > 1, knobs.batch > 2},
                    Model(needs, traffic, knobs).time(), [&] { return knob_table().print(knobs); });
  });
  const bool has_rival = needs.gemm.dtype != DType::E4M3;
  return shortlist.cheapest(has_rival && traffic.typical_rows() < 2    ? 2
                            : has_rival && traffic.typical_rows() < 32 ? 8
                                                                       : 12);
}

}  // namespace isobit::codegen::dot::wgmma
