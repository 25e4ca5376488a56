#include "codegen/dot/wgmma_schedule.h"

#include <bit>

#include "codegen/dot/product_source.h"
#include "codegen/dot/scaling.h"
#include "codegen/dot/tensor_maps.h"
#include "support/arithmetic.h"

namespace isobit::codegen::dot::wgmma {
namespace {

constexpr int kMostBuffers = 12;
constexpr int kMostLegSteps = 4;
constexpr int kChunkRows = 16;
constexpr int kInstructionDepth = 16;
constexpr int kBarrierPair = 16;
constexpr int kSwizzleBytes = 1024;
constexpr int kStagedRows = 64;
constexpr int kFlippedRoom = 128;  // Bytes of staged results, for each row.

}  // namespace

bool can_copy_asynchronously(const Gemm& gemm) {
  language::Program copy = gemm.program;
  if (!gemm.input_is_aligned() || copy.constant(gemm.depth).value_or(0) <= 0) return false;
  if (gemm.computes_weights()) return !gemm.streams.all.empty();
  return std::ranges::all_of(gemm.weights, [&](const Operand& weights) {
    return map_weights(gemm, weights, 64, copy).has_value();
  });
}

const KnobTable<Knobs>& knob_table() {
  static const KnobTable<Knobs> table(
      "wgmma", {{"rows", &Knobs::rows, {128, 16, 32, 48, 64, 80, 96, 112, 144, 160, 176, 256}},
                {"consumers", &Knobs::consumers, {2, 1, 3, 4}},
                {"slices", &Knobs::slices, {1, 2}},
                {"depth", &Knobs::depth, {64, 128, 256, 384, 512}},
                {"blocks", &Knobs::blocks, {1, 2}},
                {"spool", &Knobs::spool, {0, 32, 64, 96}},
                {"quantize", &Knobs::quantize, {0, 1}},
                {"batch", &Knobs::batch, {1, 2, 4}},
                {"unit", &Knobs::unit, {16, 8}},
                {"scan", &Knobs::scan, {0, 1}},
                {"cluster", &Knobs::cluster, {1, 2}},
                {"claim", &Knobs::claim, {0, 1}},
                {"span", &Knobs::span, {1, 2, 4, 8}},
                {"evict", &Knobs::evict, {0, 1}},
                {"flip", &Knobs::flip, {0, 1}, true},
                {"box", &Knobs::box, {0, 1}, true},
                {"turns", &Knobs::turns, {0, 1}, true}});
  return table;
}

Needs::Needs(const Gemm& gemm)
    : gemm(gemm), plain_loads(!can_copy_asynchronously(gemm)), row_bytes(dot::row_bytes(gemm)) {
  Scaling scaling(gemm);
  can_box = !plain_loads && map_input(gemm, 64, scaling.program).has_value();
  row_scale_bytes = scaling.row_bytes();
  column_scale_bytes = scaling.column_bytes();
  scale_columns = scaling.columns;
  if (!gemm.folds()) return;
  blocks = ceil_div(*gemm.program.constant(gemm.depth), gemm.block_length);
  // A leg's scales pass through the scout's registers.
  const int64_t most = std::max(kMostLegSteps * 4 / row_scale_bytes, 1);
  leg_steps =
      static_cast<int>(std::min(std::bit_ceil<uint64_t>(blocks), std::bit_floor<uint64_t>(most)));
}

Budget::Budget(const Needs& needs, const Knobs& knobs) {
  // A ticket lasts until its results are stored, which a short tile's successors mustn't wait for.
  const bool is_short = needs.gemm.program.constant(needs.gemm.depth).value_or(0) <= 1024;
  tickets = knobs.rows <= 64 || knobs.turns || (knobs.spool && is_short) ? 4 : 3;
  fits = divide_memory(needs, knobs) && divide_registers(needs, knobs);
}

// This follows WgmmaLoop::Shared.
bool Budget::divide_memory(const Needs& needs, const Knobs& knobs) {
  const Gemm& gemm = needs.gemm;
  const int available = (gemm.problem.target.shared_bytes + kReservedSharedBytes) / knobs.blocks -
                        kReservedSharedBytes;
  int64_t leg = 4 * needs.row_scale_bytes + needs.column_scale_bytes;
  if (gemm.folds()) {
    legs = 3;
    leg =
        needs.leg_steps * (knobs.rows * needs.row_scale_bytes +
                           ceil_div(knobs.strip(), needs.scale_columns) * needs.column_scale_bytes);
  }
  int fixed = tickets * (knobs.rows * (8 + needs.row_bytes) + 40 + kBarrierPair) +
              legs * static_cast<int>(round_up(leg, 16) + kBarrierPair) +
              (knobs.scan ? 4 * knobs.rows : 0) + 64;
  const int lines = knobs.strip() * gemm.dot_count();
  const int line = knobs.depth * gemm.element_bytes();
  int weights = lines * line;
  if (gemm.computes_weights()) {
    weights = static_cast<int>(
        round_up(gemm.streams.step_bytes(knobs.depth, knobs.strip()), kSwizzleBytes));
  }
  if ((gemm.computes_weights() || knobs.turns) && gemm.output_is_aligned()) {
    const int staged_rows = kStagedRows / (gemm.computes_weights() ? knobs.slices : 1);
    fixed += knobs.consumers * std::min(knobs.rows, staged_rows) * knobs.slices * 64 * 2;
  }
  if (knobs.flip) fixed += knobs.rows * kFlippedRoom;
  const int buffer = weights + knobs.rows * line + kBarrierPair;
  const int chunk = kChunkRows * (knobs.strip() * 2 + 16) + kBarrierPair;

  const int room = available - fixed;
  buffers = std::min((room - knobs.spool / kChunkRows * chunk) / buffer, kMostBuffers);
  const int most_chunks = knobs.spool ? std::max(knobs.rows, knobs.spool) / kChunkRows : 0;
  const int chunks = std::min((room - buffers * buffer) / chunk, most_chunks);
  spool_rows = chunks * kChunkRows;
  shared_bytes = fixed + buffers * buffer + chunks * chunk;
  return buffers >= std::max(3, gemm.folds() ? 2 * knobs.batch : 0);
}

bool Budget::divide_registers(const Needs& needs, const Knobs& knobs) {
  const Gemm& gemm = needs.gemm;
  const int parts = knobs.slices * gemm.dot_count();
  const int part = knobs.flip ? 64 : knobs.rows / 2;
  // The gathering waves hold an address for every eighth row.
  const int addresses = knobs.box ? 12 : knobs.rows / 4;
  const int others = gemm.computes_weights() ? 20 : gemm.folds() ? 24 : 28;
  const int least = knobs.spool || gemm.folds() || gemm.computes_weights() ? 56 : 0;
  const int producer_needs = static_cast<int>(round_up(std::max(addresses + others, least), 8));
  const int even_share = std::min(65536 / (knobs.threads() * knobs.blocks) / 8 * 8, 256);
  const int most = std::min(
      (even_share * (knobs.consumers + 1) - producer_needs) / knobs.consumers / 8 * 8, 256);

  int consumer_needs = parts * part + 40;
  if (gemm.computes_weights()) consumer_needs += parts * 8 * knobs.batch;
  if (knobs.flip) {
    consumer_needs = (parts + 1) * part + 32;
  } else if (gemm.folds()) {
    if (knobs.batch > 1 || 2 * parts * part + 48 <= most) parts_in_flight = knobs.batch * parts;
    consumer_needs = (parts + parts_in_flight) * part + 32;
    // A lane has four rows of a chunk, and the count above has room for two chunks.
    const int chunks = knobs.rows / kChunkRows;
    if (consumer_needs + (chunks - 2) * needs.row_scale_bytes <= most) held_chunks = chunks;
  }
  if (consumer_needs + 24 > even_share && even_share <= 248) {
    producer_registers = producer_needs;
    consumer_registers = most;
  }
  return consumer_needs <= most;
}

bool is_legal_depth(const Gemm& gemm, int depth) {
  const int bytes = depth * gemm.element_bytes();
  if (gemm.folds()) return depth == gemm.block_length;
  return bytes == 128 || bytes == 256 || (bytes == 512 && gemm.computes_weights());
}

bool is_legal(const Needs& needs, const Knobs& knobs) {
  const Gemm& gemm = needs.gemm;
  if (!is_legal_depth(gemm, knobs.depth) || (knobs.spool && !gemm.output_is_aligned()))
    return false;
  if (knobs.quantize && !(gemm.can_quantize() && !knobs.spool && knobs.strip() == kBlockUnit)) {
    return false;
  }
  if (knobs.batch > 1 && !gemm.computes_weights() &&
      (knobs.batch > needs.leg_steps || needs.blocks % knobs.batch != 0)) {
    return false;
  }
  // One batch of a step is multiplied while another is computed.
  if (gemm.computes_weights() && 2 * knobs.batch * kInstructionDepth > knobs.depth) return false;
  if (knobs.scan && (gemm.grouping.is_dense() || knobs.cluster > 1 || knobs.claim)) return false;
  if (needs.plain_loads && knobs.cluster > 1) return false;
  if (knobs.turns && (knobs.consumers != 2 || gemm.folds() || knobs.spool || knobs.quantize))
    return false;
  // The spool needs the rows past a tile's last to repeat it, and in a box they don't.
  if (knobs.box && (!needs.can_box || knobs.spool)) return false;
  if (knobs.flip &&
      !(gemm.folds() && gemm.output_is_aligned() && !knobs.spool && knobs.batch == 1 &&
        knobs.rows == 64 * knobs.consumers && knobs.unit == Knobs{}.unit)) {
    return false;
  }
  if (gemm.computes_weights() &&
      (knobs.spool || ((knobs.cluster > 1 || knobs.evict) && !gemm.streams.has_bulk_codes()))) {
    return false;
  }
  // Computing weights takes more waves to keep a processor busy than multiplying does.
  const int most_consumers = gemm.computes_weights() ? 4 : 2;
  return knobs.slices * gemm.dot_count() <= 2 && knobs.blocks * knobs.consumers <= most_consumers &&
         Budget(needs, knobs).fits;
}

}  // namespace isobit::codegen::dot::wgmma
