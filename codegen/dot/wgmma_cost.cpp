// Ranks the schedules of templates/device/loops/wgmma.cuh.
//
// A launch takes the longer of two times: that of moving its bytes through memory, and that of its
// busiest processor's strips. A strip takes the longest of its products, its bytes from L2 and its
// waits, plus its epilogue. Those are counted. What counting misses is in the named shares below.

#include <cmath>

#include "codegen/dot/wgmma_schedule.h"

namespace isobit::codegen::dot::wgmma {
namespace {

// All of these are fitted to MoE layers and dense products on an H100.

// Microseconds.
constexpr double kStartTime = 3.0;     // Until the first product.
constexpr double kClusterTime = 1.2;   // To start and end one, unless a sort hides that.
constexpr double kScoutTime = 2.0;     // To find a tile and write its ticket.
constexpr double kFoldTime = 0.25;     // A fold's wait for a batch of steps.
constexpr double kMapTime = 1.5;       // The launch that a fused quantiser saves.
constexpr double kEpilogueTime = 0.2;  // For a strip,
constexpr double kResultTime = 6e-5;   // and for each of its sums.

// What a strip costs the matrix unit beside its rows, as a number of rows.
constexpr double kSpareRows = 8;
constexpr double kLeastRows = 56;  // A narrow wgmma waits for shared memory to deliver the weights.
constexpr double kFoldRows = 64;

// Factors on the time of the products.
constexpr double kNarrowStrip = 1.35;  // Under 256 lines, each row is read for too few products.
constexpr double kNarrowDense = 1.05;  // The same, where tiles are full.
constexpr double kBoxed = 0.96;
constexpr double kFlipped = 1.19;         // It scales all of a tile's rows, however few it has.
constexpr double kFlippedCluster = 1.06;  // Four consumers wait for one another.
constexpr double kTurns = 1.1;         // It hides the epilogue, and has never been faster for that.
constexpr double kLoneConsumer = 1.3;  // The matrix unit idles while it scales a block.
constexpr double kHeldScales = 0.9;    // They don't compete with the operands for shared memory.

// Factors on the time of L2.
constexpr double kBothWays = 0.9;
constexpr double kLoneReader = 0.6;  // Most processors are idle.

// Computed weights.
constexpr double kIdleWaves = 0.7;        // Of a scheduler's, which wait at any time.
constexpr double kBatchOperations = 1.5;  // For each weight of a batch of one instruction.

// Factors on the time of the epilogue.
constexpr double kSpooled = 0.95;
constexpr double kQuantized = 3;
constexpr double kQuantizedFlipped = 1.3;

// Shares that are added to the time of the memory.
constexpr double kStreamGaps = 0.01;
constexpr double kRereads = 0.1;       // A group's weights are read by more than one cluster.
constexpr double kGatheredRow = 1e-4;  // For each row of a tile.
constexpr double kRaggedRows = 0.06;   // They end within a step, and are slow to gather.
constexpr double kShortRing = 0.05;    // It has fewer than kLongRing buffers.
constexpr double kTwoLongWalks =
    0.02;  // Two blocks on a processor, each with over kLongWalk steps.
constexpr int kLongRing = 4;
constexpr int kLongWalk = 16;
constexpr double kShortRingWaits = 1.1;  // A factor on a strip's time.

// Factors on the time of the memory, for the wrong choice of `evict`. Weights that are read once
// stream faster if they don't push the rest out of L2, unless the rows don't stay there anyway.
// A dense product has not been seen to gain.
constexpr double kEvictedAndReread = 1.3;
constexpr double kKeptInVain = 1.12;
constexpr double kEvictedInVain = 1.01;
constexpr double kFewRereads = 0.1;
constexpr double kManyRows = 100;  // Of a group.

// Factors on the whole. Claiming keeps the blocks that share weights in step, but a tile of fewer
// than kShortTile steps has to wait for it.
constexpr double kClaimed = 0.985;
constexpr double kClaimedShort = 1.02;
constexpr int kShortTile = 8;
// Real routing is less even than this estimate's, which favours room for more rows. But a fold
// loads scales for all of them, and a dense product's rows are known.
constexpr double kSkewRows = 0.3;
constexpr double kScaledRow = 3e-5;
// Two steps at a time do no harm, and more only help a long walk along k.
constexpr double kPairedSteps = 0.999;

constexpr double factor_if(bool holds, double factor) { return holds ? factor : 1; }
constexpr double share_if(bool holds, double share) { return holds ? share : 0; }

class Model {
 public:
  Model(const Needs& needs, const Traffic& traffic, const Knobs& knobs)
      : gemm_(needs.gemm), traffic_(traffic), knobs_(knobs), budget_(needs, knobs) {}

  double time() const {
    // Routing makes tiles uneven, but a dense product's go in whole waves.
    const double busiest = traffic_.is_dense
                               ? std::ceil(strips_ / span_ / traffic_.processors) * span_
                               : std::max(strips_ / traffic_.processors + span_ / 2, span_);
    const double claiming =
        factor_if(knobs_.claim, steps_ * span_ >= kShortTile ? kClaimed : kClaimedShort);
    const double skew = 1 + share_if(!traffic_.is_dense, kSkewRows / knobs_.rows) +
                        share_if(gemm_.folds() || traffic_.is_dense, kScaledRow * knobs_.rows);
    // The results would be written and read again, in two bytes each.
    const double quantizer =
        kMapTime + traffic_.rows * traffic_.columns * 4 / (kMemoryBytes * traffic_.processors);
    return overlapped(memory_time(), busiest * strip_time()) * claiming * skew *
               factor_if(knobs_.turns, kTurns) *
               factor_if(gemm_.folds() && knobs_.batch == 2, kPairedSteps) +
           kStartTime + share_if(traffic_.is_dense && knobs_.cluster > 1, kClusterTime) +
           traffic_.grouping_time(knobs_.scan) - share_if(knobs_.quantize, quantizer);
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
      const double tiles = tiles_down(size);
      if (knobs_.flip) return kFlipped * knobs_.rows * tiles;
      if (gemm_.folds()) return size + kFoldRows * tiles;
      return std::max(size + (knobs_.unit / 2.0 + kSpareRows) * tiles, kLeastRows * tiles);
    });
    const double time =
        lines_ * line_bytes_ * width / 2 / kMatrixProducts *
        factor_if(lines_ < 256 && !knobs_.turns, traffic_.is_dense ? kNarrowDense : kNarrowStrip) *
        factor_if(knobs_.box, kBoxed);
    if (gemm_.computes_weights()) {
      const double computing =
          lines_ * steps_ * knobs_.depth / kLaneOperations *
          (traffic_.operations_at(knobs_.depth) + kBatchOperations / knobs_.batch);
      return overlapped(time, computing * (1 + kIdleWaves / (knobs_.consumers * knobs_.blocks)));
    }
    if (!gemm_.folds()) return time;
    if (knobs_.consumers * knobs_.blocks == 1) return time * kLoneConsumer;
    if (knobs_.flip) return time * factor_if(knobs_.cluster > 1, kFlippedCluster);
    return time * factor_if(budget_.held_chunks > 1 || knobs_.rows <= 16, kHeldScales);
  }

  // What one strip adds to the time of its processor, whose blocks hide each other's waits.
  double strip_time() const {
    const double blocks =
        std::clamp<double>(strips_ / span_ / traffic_.processors, 1, knobs_.blocks);
    const double weights = lines_ * traffic_.weight_bytes / traffic_.element_bytes / knobs_.cluster;
    const double inputs = rows_ * gathered();
    // It is the copy engine that limits a dense product, and gathered rows go another way.
    const double lines = traffic_.is_dense && !knobs_.box
                             ? std::max({weights, inputs, kBothWays * (weights + inputs)})
                             : weights + inputs;
    const double crowd = std::clamp(strips_ / span_ / traffic_.processors, kLoneReader, 1.0);
    const double cache = lines * line_bytes_ / kCacheBytes * factor_if(traffic_.is_dense, crowd);
    const double epilogue =
        (kEpilogueTime + rows_ * lines_ * kResultTime) * factor_if(knobs_.spool, kSpooled) *
        factor_if(knobs_.quantize, knobs_.flip ? kQuantizedFlipped : kQuantized);
    const double waits =
        steps_ * std::max(kMemoryLatency / (budget_.buffers - (gemm_.folds() ? knobs_.batch : 1)),
                          share_if(gemm_.folds(), kFoldTime / knobs_.batch));
    const double products = overlapped(matrix_time(), cache);
    return overlapped(knobs_.turns ? overlapped(products, epilogue) : products + epilogue / blocks,
                      overlapped(waits, kScoutTime / span_) / blocks) *
           factor_if(budget_.buffers < kLongRing, kShortRingWaits);
  }

  double memory_time() const {
    const double rereads = strips_ / across_ / knobs_.cluster / traffic_.groups - 1;
    const double gathering =
        kGatheredRow * rows_ + share_if(steps_ * knobs_.depth > traffic_.depth, kRaggedRows);
    const double gaps = share_if(budget_.buffers < kLongRing, kShortRing) +
                        share_if(knobs_.blocks > 1 && steps_ > kLongWalk, kTwoLongWalks);
    const double time =
        traffic_.memory_time() * short_pieces(gemm_, traffic_, knobs_.depth, knobs_.strip()) *
        (1 + kStreamGaps + kRereads * std::min(rereads, 1.0) + gathering * gathered() + gaps);
    if (rereads >= kFewRereads) return time * factor_if(knobs_.evict, kEvictedAndReread);
    if (traffic_.is_dense || traffic_.typical_rows() > kManyRows)
      return time * factor_if(knobs_.evict, kEvictedInVain);
    return time * factor_if(!knobs_.evict, kKeptInVain);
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
  if (knobs.consumers > 2 && !gemm.computes_weights()) return false;
  if (knobs.depth && !is_legal_depth(gemm, knobs.depth)) return false;
  if (knobs.spool > 32 || (knobs.spool && (!is_short || knobs.rows > 64))) return false;
  if (knobs.batch > 1 && !gemm.computes_weights() && (!gemm.folds() || knobs.rows > 32))
    return false;
  if (knobs.unit == 8 && knobs.rows <= 64) return false;
  if (knobs.turns && gemm.computes_weights()) return false;
  if (knobs.flip && traffic.typical_rows() < kManyRows) return false;
  if (knobs.turns && std::min<double>(traffic.typical_rows(), knobs.rows) < kManyRows) return false;
  if (knobs.box && traffic.rows <= 16) return false;
  if (knobs.scan && traffic.rows > kMostScannedRows) return false;
  if (knobs.cluster > 1 && traffic.group_sizes.back() <= 8) return false;
  if (knobs.claim && gemm.grouping.is_dense()) return false;
  return knobs.span <= 1 || (is_short && knobs.span * knobs.strip() < 2 * traffic.columns);
}

// The knobs whose effect the model is least sure of.
std::vector<int> kind_of(const Gemm& gemm, const Knobs& knobs) {
  const int waves = knobs.consumers * knobs.blocks;
  if (gemm.computes_weights()) {
    return {waves,          knobs.strip(), knobs.cluster, knobs.scan,
            knobs.span > 1, knobs.depth,   knobs.box};
  }
  return {waves,          knobs.strip(),  knobs.cluster,   knobs.claim + 2 * knobs.scan,
          knobs.quantize, knobs.span > 1, knobs.batch > 2, knobs.turns,
          knobs.box};
}

// With few rows, mma is a rival for all but e4m3. Formulas take long to compile.
size_t worth_trying(const Gemm& gemm, const Traffic& traffic) {
  if (gemm.dtype == DType::E4M3) return 12;
  if (gemm.computes_weights()) return traffic.rows <= kRowsOfOneToken ? 2 : 8;
  return traffic.typical_rows() < 2 ? 2 : traffic.typical_rows() < 32 ? 8 : 12;
}

}  // namespace

std::vector<Candidate> promising(const Needs& needs, const Traffic& traffic, Shortlist shortlist) {
  // These have a list of their own, so that they crowd out no schedule of an older table.
  Shortlist later = shortlist;
  const auto is_wanted = [&](const Knobs& knobs) { return is_sensible(needs, traffic, knobs); };
  knob_table().for_each_where(is_wanted, [&](const Knobs& knobs) {
    const bool has_fine_unit = knobs.rows > 64 && !knobs.flip && !needs.gemm.computes_weights();
    if (has_fine_unit != (knobs.unit == 8) || !is_legal(needs, knobs)) return;
    (knobs.flip || knobs.turns ? later : shortlist)
        .offer(kind_of(needs.gemm, knobs), Model(needs, traffic, knobs).time(),
               [&] { return knob_table().print(knobs); });
  });
  const size_t count = worth_trying(needs.gemm, traffic);
  std::vector<Candidate> candidates = shortlist.cheapest(count);
  std::ranges::copy(later.cheapest(count / 2), std::back_inserter(candidates));
  return candidates;
}

}  // namespace isobit::codegen::dot::wgmma
