// templates/device/intrinsics/hopper.cuh, over calls.h. The emulator has one view of memory and no
// caches, so proxy fences and cache hints do nothing.

#include "intrinsics/cuda.cuh"

DEVICE void store_piece(void* to, const Piece& piece) {
  if (reinterpret_cast<u64>(to) % sizeof(Piece) != 0) emulate_fault("a wide store is misaligned");
  *static_cast<Piece*>(to) = piece;
}

DEVICE void cluster_barrier() { emulate_cluster_barrier(); }

DEVICE int global_increment(int* counter) {
  return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

using Barrier = u64;

DEVICE void init_barrier(Barrier* barrier, int arrivals) {
  emulate_init_barrier(barrier, arrivals);
}
DEVICE void publish_barriers() {}
DEVICE void arrive(Barrier* barrier) { emulate_arrive(barrier, 0); }
DEVICE void arrive_if(Barrier* barrier, bool condition) {
  if (condition) arrive(barrier);
}
DEVICE void arrive_at(Barrier* barrier, int rank) { emulate_arrive_at(barrier, rank); }
DEVICE void send_to(int* place, int value, Barrier* barrier, int rank) {
  emulate_send_to(place, value, barrier, rank);
}
DEVICE void arrive_expecting(Barrier* barrier, int bytes) { emulate_arrive(barrier, bytes); }
DEVICE void arrive_after_copies(Barrier* barrier) { emulate_arrive_after_copies(barrier); }
DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  emulate_wait_for_phase(barrier, parity);
}

struct TensorMap;  // A codegen::ResolvedTensorMap.

DEVICE void prefetch_map(const TensorMap*) {}
DEVICE u64 cache_policy(bool) { return 0; }

template <int kBlocks>
DEVICE void copy_box(Piece* to, const TensorMap* map, int x, int y, int z, Barrier* barrier, u64) {
  emulate_copy_box(to, map, x, y, z, barrier, kBlocks);
}

template <int kBlocks>
DEVICE void copy_bytes(void* to, const void* from, int bytes, Barrier* barrier, u64) {
  emulate_copy_bytes(to, from, bytes, barrier, kBlocks);
}

template <int kTeamThreads>
DEVICE void team_barrier(int team) {
  emulate_team_barrier(team, kTeamThreads);
}

template <int kRegisters>
DEVICE void shrink_registers() {
  emulate_set_registers(kRegisters);
}

template <int kRegisters>
DEVICE void grow_registers() {
  emulate_set_registers(kRegisters);
}

DEVICE u64 describe_operand(const Piece* start) {
  return 1ull << 62 | 64ull << 32 | shared_address(start) / 16;
}

DEVICE void fence_shared_memory() {}
DEVICE void begin_multiplies() { emulate_begin_multiplies(); }
DEVICE void commit_multiplies() { emulate_commit_multiplies(); }

template <int kPending>
DEVICE void wait_for_multiplies() {
  emulate_wait_for_multiplies(kPending);
}

DEVICE void pin(float&) {}
DEVICE void pin(u32&) {}

template <Format kFormat, int kWidth>
DEVICE void multiply_async(float* sums, u64 a, u64 b, bool accumulate) {
  static_assert(kWidth % 8 == 0 && kWidth >= 8 && kWidth <= 256);
  static_assert(kFormat != Format::E4M3Fnuz);
  emulate_multiply_async(int(kFormat), kWidth, sums, nullptr, a, b, accumulate, false);
}

template <Format kFormat, int kWidth>
DEVICE void multiply_async(float* sums, const u32* a, u64 b, bool accumulate) {
  static_assert(kFormat == Format::F16 || kFormat == Format::BF16);
  emulate_multiply_async(int(kFormat), kWidth, sums, a, 0, b, accumulate, false);
}

template <Format kFormat, bool kTransposed>
DEVICE void multiply_64_async(float* sums, const u32* a, u64 b, bool accumulate) {
  emulate_multiply_async(int(kFormat), 64, sums, a, 0, b, accumulate, kTransposed);
}

// As two instructions, which is right only where all the elements of `more_b` are alike.
template <Format kFormat>
DEVICE void multiply_72_async(float* sums, float* more, const u32* a, u64 b, u64 more_b) {
  if (more_b <= b) emulate_fault("a wgmma's second strip lies before its first");
  multiply_64_async<kFormat, true>(sums, a, b, true);
  multiply_async<kFormat, 8>(more, a, more_b, true);
}

DEVICE void store_matrices_transposed(Piece* row, const u32 (&from)[4]) {
  emulate_store_matrices_transposed(row, from);
}
