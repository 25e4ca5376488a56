// Feeds wgmma the rows of a dense product by the copy engine (TMA), since they lie evenly apart.
#pragma once

#include "loops/strips.cuh"

// It keeps the protocol of GatheredInputs, though one thread does all the work.
template <typename Config>
struct BoxedInputs {
  template <typename Filler>
  DEVICE static void fill(const ProductOf<Config>& product, const Strip<Config>& strip,
                          Filler& filler) {
    const bool copies = u32(thread_index()) % kGatherThreads == 0 && strip.ticket.tile.rows > 0;
    const int row = strip.ticket.rows[0].index;
#pragma unroll 1
    for (int step = 0; step < strip_steps<Config>(product); ++step, filler.advance()) {
      filler.begin(strip, step);
      if (!copies) {
        arrive(filler.full());
        continue;
      }
      arrive_expecting(filler.full(), sizeof(filler.buffer().inputs));
#pragma unroll
      for (int panel = 0; panel < Buffer<Config>::kPanels; ++panel) {
        copy_box<1>(filler.buffer().inputs[panel][0], product.input_map(),
                    step * Config::kDepth + panel * Buffer<Config>::kLineElements, row, 0,
                    filler.full(), cache_policy(false));
      }
    }
  }
};
