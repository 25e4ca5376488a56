#include "tests/emulator/barriers.h"

#include <cstdlib>
#include <cstring>

#include "tests/emulator/calls.h"
#include "tests/emulator/cluster.h"

namespace isobit::emulator {
namespace {

constexpr int kMostCount = (1 << 20) - 1;

PhaseBarrier& barrier_at(Block& block, size_t offset) {
  require(!block.exited(), "a barrier of block {} is used after the block has exited", block.index);
  const auto found = block.barriers.find(offset);
  require(found != block.barriers.end(), "the barrier at {} of block {} is not initialised", offset,
          block.index);
  return found->second;
}

}  // namespace

size_t barrier_offset(const void* barrier) { return shared_offset(barrier, 8, 8); }

void signal(Block& block, size_t offset, int arrivals, int bytes) {
  PhaseBarrier& barrier = barrier_at(block, offset);
  barrier.missing -= arrivals;
  barrier.bytes += bytes;
  require(barrier.missing >= 0, "the barrier at {} gets too many arrivals", offset);
  require(std::abs(barrier.bytes) <= kMostCount, "the barrier at {} overflows its bytes", offset);
  if (barrier.missing > 0 || barrier.bytes != 0) return;
  barrier.parity ^= 1;
  barrier.missing = barrier.arrivals;
  Cluster::current().wake(barrier.waiters);
}

}  // namespace isobit::emulator

using namespace isobit::emulator;

void emulate_init_barrier(void* barrier, int arrivals) {
  require(arrivals >= 1 && arrivals <= kMostCount, "a barrier can't count {} arrivals", arrivals);
  Cluster::current().thread().block->barriers[barrier_offset(barrier)] = {arrivals, arrivals};
}

void emulate_arrive(void* barrier, int bytes) {
  Cluster& cluster = Cluster::current();
  signal(*cluster.thread().block, barrier_offset(barrier), 1, bytes);
  cluster.yield();
}

void emulate_arrive_at(void* barrier, int rank) {
  Cluster& cluster = Cluster::current();
  require(rank >= 0 && rank < std::ssize(cluster.blocks()), "the cluster has no rank {}", rank);
  signal(cluster.blocks()[rank], barrier_offset(barrier), 1, 0);
  cluster.yield();
}

void emulate_send_to(int* place, int value, void* barrier, int rank) {
  Cluster& cluster = Cluster::current();
  require(rank >= 0 && rank < std::ssize(cluster.blocks()), "the cluster has no rank {}", rank);
  Block& block = cluster.blocks()[rank];
  std::memcpy(&block.shared[shared_offset(place, sizeof value, sizeof value)], &value,
              sizeof value);
  signal(block, barrier_offset(barrier), 0, -static_cast<int>(sizeof value));
  cluster.yield();
}

// A thread that wakes two phases late sees the old parity again, and waits on, as on a GPU.
void emulate_wait_for_phase(void* barrier, int parity) {
  require(parity == 0 || parity == 1, "{} is no parity", parity);
  Cluster& cluster = Cluster::current();
  PhaseBarrier& state = barrier_at(*cluster.thread().block, barrier_offset(barrier));
  while (state.parity == parity) cluster.wait(state.waiters, "an mbarrier's phase");
}
