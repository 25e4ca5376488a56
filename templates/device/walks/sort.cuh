// Lists the rows by group: a counting sort over runs of rows. The order within a group varies from
// call to call, which changes no result.
//
// Config::kSharers blocks count the same run, and each lists some of its buckets, since one
// processor is slow at so many scattered stores. Several runs need a launch with Config::kCountOnly
// first, to learn each other's counts.
#pragma once

#include "tile.cuh"

template <typename Config>
class Sort {
  using Product = ProductOf<Config>;
  static constexpr int kBuckets = Product::kBuckets;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kSharers = Config::kSharers;
  static constexpr int kRowsPerThread = Config::kRunRows / kThreads;

  struct Shared {
    int own[kBuckets];    // How many of this run's rows each bucket has; then where they go.
    int total[kBuckets];  // How many of all rows; then where the bucket starts.
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  DEVICE static int own_run() { return u32(block_index()) / kSharers; }
  DEVICE static int run_count() { return u32(block_count()) / kSharers; }

  // Turns the totals into starts. One wave calls it.
  DEVICE static void accumulate_totals(const Product& product, Shared& shared) {
    constexpr int kPerLane = ceil_div(kBuckets, kWave);
    const int first = lane_index() * kPerLane;
    const int last = minimum(first + kPerLane, kBuckets);
    int sum = 0;
    for (int bucket = first; bucket < last; ++bucket) sum += shared.total[bucket];
    int start = running_sum(sum) - sum;
    for (int bucket = first; bucket < last; ++bucket) {
      const int count = shared.total[bucket];
      shared.total[bucket] = start;
      if (block_index() == 0) product.starts()[bucket] = start;
      start += count;
    }
    if (block_index() == 0 && lane_index() == kWave - 1) product.starts()[kBuckets] = start;
  }

  DEVICE static void add_other_runs(const Product& product, Shared& shared, int bucket) {
    int total = shared.own[bucket];
    int before = 0;
    if (run_count() > 1) {
      total = 0;
#pragma unroll 8
      for (int other = 0; other < run_count(); ++other) {
        const int count = product.counts()[i64(other) * kBuckets + bucket];
        total += count;
        if (other < own_run()) before += count;
      }
    }
    shared.total[bucket] = total;
    shared.own[bucket] = before;
  }

 public:
  DEVICE static void run(const Product& product) {
    Shared& shared = shared_memory<Shared>();
    const int thread = thread_index();
    const int first_row = own_run() * Config::kRunRows + thread;
    for (int bucket = thread; bucket < kBuckets; bucket += kThreads) shared.own[bucket] = 0;
    block_barrier();
    take_turn();

    int buckets[kRowsPerThread];
    int ranks[kRowsPerThread];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = first_row + i * kThreads;
      const int bucket = product.group(minimum(row, product.rows() - 1));
      buckets[i] = row < product.rows() ? bucket : -1;
    }
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      ranks[i] = buckets[i] < 0 ? 0 : shared_increment(&shared.own[buckets[i]]);
    }
    block_barrier();

    for (int bucket = thread; bucket < kBuckets; bucket += kThreads) {
      if constexpr (Config::kCountOnly) {
        product.counts()[i64(own_run()) * kBuckets + bucket] = shared.own[bucket];
      } else {
        add_other_runs(product, shared, bucket);
      }
    }
    if constexpr (!Config::kCountOnly) {
      block_barrier();
      if (thread < kWave) accumulate_totals(product, shared);
      // After the starts, each stage has a count of the tiles that its blocks have claimed.
      for (int i = block_index() * kThreads + thread; i < Config::kStages;
           i += block_count() * kThreads) {
        product.starts()[kBuckets + 1 + i] = 0;
      }
      block_barrier();
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) {
        if (buckets[i] < 0 || u32(buckets[i] - block_index()) % kSharers != 0) continue;
        const int position = shared.total[buckets[i]] + shared.own[buckets[i]] + ranks[i];
        product.order()[position] = first_row + i * kThreads;
      }
    }
  }
};
