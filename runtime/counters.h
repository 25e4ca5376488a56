// The process's counters. isobit::stats() reads them.
#pragma once

#include <cstdint>

namespace isobit::runtime {

enum class Count {
  Calls,
  Launches,
  Compiles,
  CompileMicroseconds,
  DiskHits,
  BundleHits,
  TableHits,
  TableMisses,
};

// Threads rarely share a cache line here, so the warm path can count.
void count(Count counter, int64_t amount = 1);

}  // namespace isobit::runtime
