// The wave of a persistent block that goes ahead of the others: it finds tiles, writes their
// tickets, and loads what the carry needs of them.
#pragma once

#include "loops/strips.cuh"
#include "walks/walk.cuh"

// Blocks that claim each tile just before they need it start tiles in order, so those that share
// rows or weights read them at about the same time.
template <typename Config>
DEVICE int claim_tile(const ProductOf<Config>& product, Ticket<Config>& ticket, int lap) {
  int number = 0;
  if (lane_index() == 0 && cluster_rank<Config>() == 0) {
    number = block_count() / Config::kCluster + global_increment(product.claims());
    if constexpr (Config::kCluster > 1) send_to(&ticket.number, number, &ticket.claimed, 1);
  } else if (lane_index() == 0) {
    arrive_expecting(&ticket.claimed, sizeof(int));
    wait_for_phase(&ticket.claimed, lap);
    number = ticket.number;
  }
  return shuffle(number, 0);
}

template <typename Config>
DEVICE void write_ticket(const ProductOf<Config>& product, const typename Config::Walk& walk,
                         const FoundTile& found, Ticket<Config>& ticket) {
  const Tile& tile = found.tile;
  bool has_zeros = false;
  if (tile.rows > 0) {
    constexpr int kPerLane = ceil_div(Config::kRows, kWave);
    int rows[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      rows[i] = walk.row(found, minimum(lane_index() + i * kWave, tile.rows - 1));
    }
    typename Config::Product::Row values[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = product.row(rows[i]);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int place = lane_index() + i * kWave;
      if (place >= Config::kRows || i * kWave >= tile.rows) break;
      const auto* input = product.input(rows[i]);
      has_zeros |= !input;
      ticket.inputs[place] = input;
      ticket.rows[place] = values[i];
    }
  }
  has_zeros = lanes_where(has_zeros) != 0;
  if (lane_index() == 0) {
    ticket.tile = tile;
    ticket.has_zeros = has_zeros;
    if constexpr (Config::kApartRows > 0) ticket.is_apart = found.is_apart;
  }
}

template <typename Config>
DEVICE void scout(const ProductOf<Config>& product, Tickets<Config>& tickets,
                  typename Config::Carry::Shared& carried, int* members) {
  const typename Config::Walk walk(product, members);
  typename Config::Carry::Supplier supplier;
  Cursor<Config::kTickets> at;
  for (int number = block_index() / Config::kCluster;;) {
    Ticket<Config>& ticket = tickets.slots[at.slot];
    write_ticket<Config>(product, walk, walk.find_next(number, cluster_rank<Config>()), ticket);
    arrive(&tickets.full[at.slot]);
    wave_barrier();
    if (ticket.tile.rows < 0) return;
    supplier.supply(product, ticket, carried);

    const int lap = at.lap;
    at.advance();
    tickets.wait_empty(at);
    if constexpr (Config::kClaims) {
      wait_for_phase(&ticket.ending, lap);
      number = claim_tile<Config>(product, ticket, lap);
    } else {
      number += block_count() / Config::kCluster;
    }
  }
}
