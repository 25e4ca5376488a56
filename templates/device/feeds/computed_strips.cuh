// Feeds wgmma weights that are computed. A whole wave starts their copies, and the consumers give
// them to the matrix unit in registers.
#pragma once

#include "feeds/windows.cuh"
#include "loops/strips.cuh"

template <typename Config>
struct ComputedStrips {
  using Product = ProductOf<Config>;
  using Step = Windows<Config, Config::kStrip>;
  static constexpr int kThreads = kWave;

  DEVICE static void prepare(const Product&) {}

  // Each thread makes one arrival at `full`.
  DEVICE static void start(const Product& product, const Strip<Config>& strip, int step,
                           Buffer<Config>& buffer, Barrier* full) {
    buffer.weights.template start<kWave>(product, strip.ticket.tile.group, strip.column(), step,
                                         lane_index());
    arrive_after_copies(full);
  }

  template <typename Atom>
  DEVICE static void compute(u32 (&to)[Atom::kParts][2][4], const Product& product,
                             const Atom& atom, const Tile& tile, const Buffer<Config>& buffer,
                             int step, int k) {
    Step::template compute<true>(to, k, [&](int own) {
      return buffer.weights.line(product, tile.group, tile.column, step, Atom::dot_of(own / 2),
                                 atom.column(Atom::slice_of(own / 2), own % 2));
    });
  }
};
