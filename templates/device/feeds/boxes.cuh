// Feeds wgmma its weights by the copy engine (TMA). The blocks of a cluster that share weights
// fetch a part each, for all. One thread calls each function.
#pragma once

#include "loops/strips.cuh"

template <typename Config>
class BoxedWeights {
  using Product = ProductOf<Config>;

 public:
  using Step = WeightPanels<Config>;
  static constexpr int kThreads = 1;
  static constexpr int kArrivals = 1;

  DEVICE static void prepare(const Product& product) {
    for (int dot = 0; dot < Product::kDots; ++dot) prefetch_map(product.weight_map(dot));
  }

  // Makes one arrival at `full`, which is complete once the step's weights are in.
  DEVICE static void start(const Product& product, const Strip<Config>& strip, int step,
                           Buffer<Config>& buffer, Barrier* full) {
    const int column = strip.column();
    const int group = strip.ticket.tile.group;
    const bool is_apart = Config::kApartRows > 0 && strip.ticket.is_apart;
    if constexpr (Config::Sink::kBorrowsBuffer) fence_shared_memory();
    arrive_expecting(full, sizeof(buffer.weights));
    if (is_apart) {
#pragma unroll
      for (int part = 0; part < Config::kCluster; ++part) {
        copy_part<1>(product, group, column, step, part, buffer, full);
      }
    } else {
      copy_part<Config::kCluster>(product, group, column, step, cluster_rank<Config>(), buffer,
                                  full);
    }
  }

 private:
  // The bucket past the last group lies outside the map, and so reads zeros.
  template <int kBlocks>
  DEVICE static void copy_part(const Product& product, int group, int column, int step, int part,
                               Buffer<Config>& buffer, Barrier* full) {
    const int line = part * (Config::kStrip / Config::kCluster);
#pragma unroll
    for (int dot = 0; dot < Product::kDots; ++dot) {
#pragma unroll
      for (int panel = 0; panel < Buffer<Config>::kPanels; ++panel) {
        copy_box<kBlocks>(buffer.weights[panel][dot][line], product.weight_map(dot),
                          step * Config::kDepth + panel * Buffer<Config>::kLineElements,
                          column + line, group, full, cache_policy(Config::kEvictsWeights));
      }
    }
  }
};
