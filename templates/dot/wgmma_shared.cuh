// What the waves of wgmma.cuh share, all in rings: a plan for each tile, a buffer for each step
// along k, a fold's scales, and the spool of results.

constexpr int kGroupThreads = 128;
constexpr int kGatherThreads = 64;
constexpr int kGatherUnit = kWave;  // Rows are planned and copied in multiples of this.
constexpr int kConsumerWaves = kConsumers * 4;
constexpr int kLinePieces = 8;  // The swizzle fixes a line in shared memory at 128 bytes.
constexpr int kLineElements = kLinePieces * kPieceElements;
constexpr int kPanels = kDepth / kLineElements;
constexpr int kPieceResults = 8;
constexpr int kChunkRows = 16;
constexpr bool kSpools = kSpoolRows > 0;
constexpr int kChunks = kSpools ? kSpoolRows / kChunkRows : 1;
// A tile is done in up to kSpan strips of columns, one after another.
constexpr int kStrip = kConsumers * kSlices * 64;
static_assert(kColumns == kSpan * kStrip && kRows % kChunkRows == 0);

// Under a fold a step is a block, and scales come for a leg of kLegSteps steps at a time.
constexpr int kScaleRuns = ceil_div(kStrip, kScaleColumns);

struct Buffer {
  Piece weights[kPanels][kDots][kStrip][kLinePieces];
  Piece inputs[kPanels][kRows][kLinePieces];
};

// The spare piece puts neighbouring rows in different banks.
using Chunk = Piece[kSpools ? kChunkRows : 1][kSpools ? kStrip / kPieceResults + 1 : 1];

// Of the four rows that a consumer's lane has in a chunk.
struct alignas(16) LaneScales {
  Stage::RowScales rows[4];
};

struct Leg {
  LaneScales lanes[kFolds ? kLegSteps : 1][kFolds ? kRows / 4 : 1];
  Stage::ColumnScales runs[kFolds ? kLegSteps : 1][kFolds ? kScaleRuns : 1];
};

struct Plan {
  const Element* inputs[kRows];
  Stage::Row rows[kRows];  // Up to a multiple of kGatherUnit, the last row repeats.
  Tile tile;
  int is_apart;     // As in PlacedTile.
  int has_zeros;    // An input is null.
  int number;       // Of the tile, as the cluster's first block claimed it.
  Barrier claimed;  // `number` has arrived.
  Barrier ending;   // The loads are nearly all on their way.
};

// A ring of kCount slots between writers and readers, each of which keeps a Cursor.
template <int kCount>
struct Ring {
  struct Cursor {
    int slot = 0;
    int lap = 0;

    DEVICE void advance() {
      if (++slot == kCount) {
        slot = 0;
        lap ^= 1;
      }
    }
  };

  Barrier full[kCount];
  Barrier empty[kCount];

  DEVICE void init(int writers, int readers) {
    for (int slot = 0; slot < kCount; ++slot) {
      init_barrier(&full[slot], writers);
      init_barrier(&empty[slot], readers);
    }
  }
  DEVICE void wait_full(Cursor at) { wait_for_phase(&full[at.slot], at.lap); }
  DEVICE void wait_empty(Cursor at) { wait_for_phase(&empty[at.slot], at.lap ^ 1); }
};
using BufferCursor = Ring<kBuffers>::Cursor;
using PlanCursor = Ring<kPlans>::Cursor;
using LegCursor = Ring<kLegs>::Cursor;
using SpoolCursor = Ring<kChunks>::Cursor;

struct Shared {
  Buffer buffers[kBuffers];
  Chunk spool[kChunks];
  Leg legs[kLegs];
  Plan plans[kPlans];
  Ring<kBuffers> buffer_ring;
  Ring<kPlans> plan_ring;
  Ring<kLegs> leg_ring;
  Ring<kChunks> spool_ring;
  int members[kGrouping == Grouping::Scan ? kRows : 1];
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE int cluster_rank() { return u32(block_index()) % kCluster; }

// A product of no terms still takes a step, of zeros.
DEVICE int strip_steps(const Stage& stage) { return maximum(step_count(stage), 1); }

struct Strip {
  Plan& plan;
  int number;  // Within its tile.
  int count;

  DEVICE int column() const { return plan.tile.column + number * kStrip; }
};

template <typename Work>
DEVICE void for_each_strip_of(const Stage& stage, Plan& plan, Work work) {
  const int count =
      kSpan == 1 ? 1 : minimum(ceil_div(stage.columns() - plan.tile.column, kStrip), kSpan);
#pragma unroll 1
  for (int number = 0; number < count; ++number) work(Strip{plan, number, count});
}

// Calls `work` on each strip of each of the block's plans in turn.
template <typename Work>
DEVICE void for_each_strip(const Stage& stage, Shared& shared, Work work) {
  for (PlanCursor at;; at.advance()) {
    shared.plan_ring.wait_full(at);
    Plan& plan = shared.plans[at.slot];
    if (plan.tile.rows < 0) return;
    for_each_strip_of(stage, plan, work);
    arrive(&shared.plan_ring.empty[at.slot]);
  }
}
