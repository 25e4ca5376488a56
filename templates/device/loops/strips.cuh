// What the waves of a persistent block share: a ticket for each tile, and a buffer for each step
// along k. A tile is done in up to Config::kSpan strips of columns, one after another.
#pragma once

#include "loops/ring.cuh"
#include "tile.cuh"

constexpr int kGroupWaves = 4;  // A warpgroup.
constexpr int kGroupThreads = kGroupWaves * kWave;
constexpr int kGatherThreads = 2 * kWave;
constexpr int kLinePieces = 8;  // The swizzle fixes a line in shared memory at 128 bytes.
constexpr int kChunkRows = 16;  // Results and scales move in chunks of this many rows.

template <typename Config>
constexpr int kPanelsOf = Config::kDepth / (kLinePieces * Config::Product::kPieceElements);

// A step of weights as the matrix unit reads them from shared memory.
template <typename Config>
using WeightPanels = Piece[kPanelsOf<Config>][Config::Product::kDots][Config::kStrip][kLinePieces];

template <typename Config>
struct Buffer {
  static constexpr int kLineElements = kLinePieces * Config::Product::kPieceElements;
  static constexpr int kPanels = kPanelsOf<Config>;
  // The swizzle's pattern repeats after this many bytes, and each operand must start with it.
  static constexpr int kPattern = 1024;
  using Weights = typename Config::WeightFeed::Step;

  union {
    Weights weights;
    u8 room[ceil_div(sizeof(Weights), kPattern) * kPattern];
  };
  Piece inputs[kPanels][Config::kRows][kLinePieces];
};

// All that the other waves need to know of a tile. Up to a multiple of kWave, its last row repeats.
template <typename Config>
struct Ticket {
  const typename Config::Product::Element* inputs[Config::kRows];
  typename Config::Product::Row rows[Config::kRows];
  Tile tile;
  int is_apart;     // As in FoundTile.
  int has_zeros;    // An input is null.
  int number;       // Of the next tile, as the cluster's first block claimed it.
  Barrier claimed;  // `number` has arrived.
  Barrier ending;   // The loads are nearly all on their way.
};

template <typename Config>
using Buffers = Ring<Buffer<Config>, Config::kBuffers>;
template <typename Config>
using Tickets = Ring<Ticket<Config>, Config::kTickets>;

template <typename Config>
struct Strip {
  Ticket<Config>& ticket;
  int number;  // Within its tile.
  int count;

  DEVICE int column() const { return ticket.tile.column + number * Config::kStrip; }
  // Through a shuffle, the compiler knows that the whole wave branches alike.
  DEVICE int rows() const { return shuffle(ticket.tile.rows, 0); }
};

template <typename Config>
DEVICE int cluster_rank() {
  return u32(block_index()) % Config::kCluster;
}

// A product of no terms still takes a step, of zeros.
template <typename Config>
DEVICE int strip_steps(const ProductOf<Config>& product) {
  return maximum(step_count<Config>(product), 1);
}

template <typename Config, typename Work>
DEVICE void for_each_strip_of(const ProductOf<Config>& product, Ticket<Config>& ticket, Work work) {
  const int count = Config::kSpan == 1
                        ? 1
                        : minimum(ceil_div(product.columns() - ticket.tile.column, Config::kStrip),
                                  Config::kSpan);
#pragma unroll 1
  for (int number = 0; number < count; ++number) work(Strip<Config>{ticket, number, count});
}

// Calls `work` on each strip of each of the block's tiles in turn.
template <typename Config, typename Work>
DEVICE void for_each_strip(const ProductOf<Config>& product, Tickets<Config>& tickets, Work work) {
  for (Cursor<Config::kTickets> at;; at.advance()) {
    tickets.wait_full(at);
    Ticket<Config>& ticket = tickets.slots[at.slot];
    if (ticket.tile.rows < 0) return;
    for_each_strip_of<Config>(product, ticket, work);
    arrive(&tickets.empty[at.slot]);
  }
}

// Must come between a buffer's barrier and its products, if threads have written any of it.
template <typename Config>
DEVICE void fence_inputs() {
  if constexpr (!Config::kBoxesInputs) fence_shared_memory();
}

// Keeps two consumers' strips in order. A barrier tells only the parity of its phase, so a consumer
// may not wait for a buffer until the other has seen all the earlier ones.
struct Turns {
  Barrier ready[2];

  DEVICE void init() {
    for (Barrier& barrier : ready) init_barrier(&barrier, kGroupThreads);
  }

  // Returns the barrier that hands the turn on. The first consumer's first turn needs none.
  DEVICE Barrier* take(Cursor<2> turn) {
    wait_for_phase(&ready[turn.slot], turn.slot == 0 ? turn.lap ^ 1 : turn.lap);
    return &ready[turn.slot ^ 1];
  }
};

// A consumer wave's place in the ring of buffers.
template <typename Config>
struct Intake {
  Buffers<Config>& buffers;
  Cursor<Config::kBuffers> at;
  Barrier* next_turn = nullptr;

  // Once all of a strip's products are under way.
  DEVICE void end_turn() const {
    if constexpr (Config::kTakesTurns) arrive(next_turn);
  }

  // Weights may come from any block of the cluster, so all of them are told.
  DEVICE void release(int slot) const {
    if (lane_index() >= Config::kCluster) return;
    if constexpr (Config::kCluster == 1) {
      arrive(&buffers.empty[slot]);
    } else {
      arrive_at(&buffers.empty[slot], lane_index());
    }
  }
};
