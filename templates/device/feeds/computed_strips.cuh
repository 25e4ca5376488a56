// Feeds wgmma weights that are computed, which the consumers give to the matrix unit in registers.
// With Config::kBoxesCodes the copy engine brings their first stream. A whole wave copies the rest.
#pragma once

#include "feeds/boxes.cuh"
#include "feeds/formula.cuh"

template <typename Config>
struct ComputedStrips {
  using Product = ProductOf<Config>;
  using Step = Windows<Config, Config::kStrip>;
  static constexpr int kThreads = kWave;
  static constexpr int kArrivals = kThreads + Config::kBoxesCodes;

  DEVICE static void prepare(const Product& product) {
    if constexpr (Config::kBoxesCodes) Boxes<Config, Codes>::prepare(product);
  }

  DEVICE static void start(const Product& product, const Strip<Config>& strip, int step,
                           Buffer<Config>& buffer, Barrier* full) {
    if constexpr (Config::kBoxesCodes) {
      if (lane_index() == 0) Boxes<Config, Codes>::start(product, strip, step, buffer, full);
    }
    buffer.weights.template start<kWave, Config::kBoxesCodes>(product, strip.ticket.tile.group,
                                                              strip.column(), step, lane_index());
    arrive_after_copies(full);
  }

  template <typename Atom>
  struct LineOf {
    using Line = typename Step::Line;

    const Product& product;
    const Atom& atom;
    const Tile& tile;
    const Step& weights;
    int step;

    DEVICE Line operator()(u32 own) const {
      return weights.line(product, tile.group, tile.column, step, Atom::dot_of(own / 2),
                          atom.column(Atom::slice_of(own / 2), own % 2));
    }
  };
  template <typename Atom>
  using Share = FormulaStep<Config, Atom::kParts, LineOf<Atom>>;

 private:
  // A box is as wide as a window's pitch, so it also brings some bytes that nothing reads.
  struct Codes {
    static constexpr int kPanels = 1;
    static constexpr int kBytes = Product::kDots * Config::kStrip * Config::kWindows[0].pitch;

    DEVICE static int start(int step, int /*panel*/) { return step * Config::kBoxStep; }
    DEVICE static Piece* place(Step& weights, int /*panel*/, int dot, int line) {
      return weights.codes(dot, line);
    }
  };
};
