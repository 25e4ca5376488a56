// The main loop for many rows, and for e4m3, on sm_90a: persistent blocks, with a role for each
// wave.
//
//   wave 0      scouts: finds tiles and writes their tickets
//   wave 1      starts the weights' feed, from as many threads as that needs
//   waves 2, 3  run the inputs' feed
//   the others  Config::kConsumers warpgroups, which multiply and give the sink their own columns
//
// A sink that needs a wave takes wave 1, and then wave 2 starts the weights as well. With
// Config::kTakesTurns each consumer has every other strip whole, and stores it during the next.
#pragma once

#include "loops/scout.cuh"
#include "sinks/chunks.cuh"

template <typename Config>
class WgmmaLoop {
  using Product = ProductOf<Config>;
  using Atom = typename Config::Atom;
  using Carry = typename Config::Carry;
  using Sink = typename Config::Sink;
  static constexpr int kWeightThreads = Config::WeightFeed::kThreads;
  static_assert(kWeightThreads == 1 || !Sink::kHasWave);
  static_assert(Config::kColumns == Config::kSpan * Config::kStrip);
  static_assert(Config::kRows % kChunkRows == 0);

  struct Shared {
    Buffers<Config> buffers;
    typename Sink::Shared sink;
    typename Carry::Shared carry;
    Tickets<Config> tickets;
    Turns turns;
    int members[Config::Walk::kMembers];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

 public:
  DEVICE static void run(const Product& product) {
    Shared& shared = shared_memory<Shared>();
    const int wave = shuffle(thread_index() / kWave, 0);
    if (thread_index() == 0) prepare(product, shared);
    if constexpr (Config::kCluster > 1) {
      cluster_barrier();
    } else {
      block_barrier();
    }
    // Early, tickets and weights don't wait for the step that makes the inputs.
    if (!Config::kEarly || wave >= (Sink::kHasWave ? 1 : 2)) take_turn();

    if (wave < kGroupWaves) {
      if constexpr (Config::kConsumerRegisters > 0) shrink_registers<Config::kProducerRegisters>();
      if (wave == 0) {
        scout<Config>(product, shared.tickets, shared.carry, shared.members);
      } else if (wave >= 2) {
        feed_inputs(product, shared);
      } else if constexpr (Sink::kHasWave) {
        Sink::drain(product, shared.tickets, shared.sink);
      } else if (lane_index() < kWeightThreads) {
        feed_weights(product, shared);
      }
    } else {
      if constexpr (Config::kConsumerRegisters > 0) grow_registers<Config::kConsumerRegisters>();
      consume(product, shared, Atom(wave - kGroupWaves));
    }
    // A block's barriers must outlive the other blocks' arrivals at them.
    if constexpr (Config::kCluster > 1) cluster_barrier();
  }

 private:
  DEVICE static void prepare(const Product& product, Shared& shared) {
    shared.buffers.init(
        Config::WeightFeed::kArrivals + kGatherThreads,
        (Config::kTakesTurns ? 1 : Config::kConsumers) * kGroupWaves * Config::kCluster);
    if constexpr (Config::kTakesTurns) shared.turns.init();
    shared.tickets.init(kWave, (Sink::kHasWave ? kWave : kWeightThreads) + kGatherThreads +
                                   Config::kConsumers * kGroupThreads);
    shared.carry.init();
    shared.sink.init();
    for (Ticket<Config>& ticket : shared.tickets.slots) {
      init_barrier(&ticket.claimed, 1);
      init_barrier(&ticket.ending, 1);
    }
    publish_barriers();
    Config::WeightFeed::prepare(product);
  }

  // A feeding thread's place in the ring of buffers.
  struct Filler {
    const Product& product;
    Buffers<Config>& buffers;
    Cursor<Config::kBuffers> at;

    DEVICE Buffer<Config>& buffer() const { return buffers.slots[at.slot]; }
    DEVICE Barrier* full() const { return &buffers.full[at.slot]; }
    DEVICE void advance() { at.advance(); }

    DEVICE void begin(const Strip<Config>& strip, int step) const {
      buffers.wait_empty(at);
      if (Sink::kHasWave && u32(thread_index()) % kGatherThreads == 0) start_weights(strip, step);
    }

    DEVICE void start_weights(const Strip<Config>& strip, int step) const {
      // This many steps last about as long as scouting a tile does.
      constexpr int kLead = 8 / Buffer<Config>::kPanels;
      const int steps = strip_steps<Config>(product);
      if (Config::kClaims && (kWeightThreads == 1 || lane_index() == 0) &&
          strip.number * steps + step == maximum(strip.count * steps - kLead, 0)) {
        arrive(&strip.ticket.ending);
      }
      Config::WeightFeed::start(product, strip, step, buffer(), full());
    }
  };

  DEVICE static void feed_weights(const Product& product, Shared& shared) {
    Filler filler{product, shared.buffers};
    for_each_strip<Config>(product, shared.tickets, [&](const Strip<Config>& strip) {
#pragma unroll 1
      for (int step = 0; step < strip_steps<Config>(product); ++step, filler.advance()) {
        shared.buffers.wait_empty(filler.at);
        filler.start_weights(strip, step);
      }
    });
    if constexpr (Product::kComputesWeights) {
      commit_copies();
      wait_for_copies<0>();
    }
  }

  DEVICE static void feed_inputs(const Product& product, Shared& shared) {
    Filler filler{product, shared.buffers};
    for_each_strip<Config>(product, shared.tickets, [&](const Strip<Config>& strip) {
      Config::InputFeed::fill(product, strip, filler);
    });
    commit_copies();
    wait_for_copies<0>();
  }

  struct Consumer {
    Intake<Config> intake;
    Carry carry;
    Sink sink;
    typename Atom::Sums sums = {};

    // Runs the narrowest of the schedule's widths that holds the rows. So a group pays for its rows
    // rounded up to Config::kRowUnit, not for a whole tile.
    template <int kIndex = 0>
    DEVICE int multiply(const Product& product, const Atom& atom, Shared& shared,
                        const Tile& tile) {
      constexpr int kWidth = Config::kWidths[kIndex];
      if constexpr (kWidth < Config::kRows) {
        if (tile.rows > kWidth) return multiply<kIndex + 1>(product, atom, shared, tile);
      }
      return carry.template multiply<kWidth>(product, atom, tile, intake, shared.carry, sums);
    }
  };

  DEVICE static void consume(const Product& product, Shared& shared, const Atom& atom) {
    Consumer own{{shared.buffers}};
    Cursor<2> turn;
    // With long formulas, the compiler would make this a call, and put the sums in memory.
    const auto take = [&](const Strip<Config>& strip) __attribute__((always_inline)) {
      if constexpr (Config::kTakesTurns) {
        const Cursor<2> now = turn;
        turn.advance();
        if (now.slot != atom.consumer()) return own.intake.at.skip(strip_steps<Config>(product));
        own.intake.next_turn = shared.turns.take(now);
      }
      const int rows = strip.rows();
      const int last =
          own.multiply(product, atom, shared, {strip.ticket.tile.group, strip.column(), rows});
      own.sink.take({product, atom, own.sums, strip.ticket, strip.column(), rows}, shared.sink,
                    shared.buffers.slots[last]);
      if constexpr (Sink::kBorrowsBuffer) {
        wave_barrier();
        own.intake.release(last);
      }
    };
    for_each_strip<Config>(product, shared.tickets, take);
  }
};
