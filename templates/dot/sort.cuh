// Lists the rows by group: a counting sort in which each block takes a run of rows. The order
// within a group varies from run to run, which changes no result.
//
// One block does it all. Several need a launch with kCountOnly first, to learn each other's counts.

constexpr int kRowsPerThread = kRowsPerBlock / kThreads;

struct Shared {
  int own[kBuckets];    // How many of this block's rows each bucket has; then where they go.
  int total[kBuckets];  // How many of all rows; then where the bucket starts.
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Turns the totals into starts. One wave calls it.
DEVICE void accumulate_totals(const Stage& stage, Shared& shared) {
  constexpr int kPerLane = ceil_div(kBuckets, kWave);
  const int first = lane_index() * kPerLane;
  const int last = minimum(first + kPerLane, kBuckets);
  int sum = 0;
  for (int bucket = first; bucket < last; ++bucket) sum += shared.total[bucket];
  int start = running_sum(sum) - sum;
  for (int bucket = first; bucket < last; ++bucket) {
    const int count = shared.total[bucket];
    shared.total[bucket] = start;
    if (block_index() == 0) stage.starts()[bucket] = start;
    start += count;
  }
  if (block_index() == 0 && lane_index() == kWave - 1) stage.starts()[kBuckets] = start;
}

DEVICE void add_other_blocks(const Stage& stage, Shared& shared, int bucket) {
  int total = shared.own[bucket];
  int before = 0;
  if (block_count() > 1) {
    total = 0;
#pragma unroll 8
    for (int block = 0; block < block_count(); ++block) {
      const int count = stage.counts()[i64(block) * kBuckets + bucket];
      total += count;
      if (block < block_index()) before += count;
    }
  }
  shared.total[bucket] = total;
  shared.own[bucket] = before;
}

DEVICE void run(const Stage& stage) {
  Shared& shared = shared_memory<Shared>();
  const int thread = thread_index();
  const int first_row = block_index() * kRowsPerBlock + thread;
  for (int bucket = thread; bucket < kBuckets; bucket += kThreads) shared.own[bucket] = 0;
  block_barrier();
  wait_for_predecessor();
  release_successor();

  int buckets[kRowsPerThread];
  int ranks[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int row = first_row + i * kThreads;
    const int bucket = stage.group(minimum(row, stage.rows() - 1));
    buckets[i] = row < stage.rows() ? bucket : -1;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    ranks[i] = buckets[i] < 0 ? 0 : shared_increment(&shared.own[buckets[i]]);
  }
  block_barrier();

  for (int bucket = thread; bucket < kBuckets; bucket += kThreads) {
    if constexpr (kCountOnly) {
      stage.counts()[i64(block_index()) * kBuckets + bucket] = shared.own[bucket];
    } else {
      add_other_blocks(stage, shared, bucket);
    }
  }
  if constexpr (!kCountOnly) {
    block_barrier();
    if (thread < kWave) accumulate_totals(stage, shared);
    // After the starts, each stage has a count of the tiles that its blocks have claimed.
    for (int i = block_index() * kThreads + thread; i < kStages; i += block_count() * kThreads) {
      stage.starts()[kBuckets + 1 + i] = 0;
    }
    block_barrier();
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (buckets[i] < 0) continue;
      const int position = shared.total[buckets[i]] + shared.own[buckets[i]] + ranks[i];
      stage.order()[position] = first_row + i * kThreads;
    }
  }
}
