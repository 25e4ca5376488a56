// Named intrinsics of sm_90a. The tests replace this file with an emulation.
#pragma once

#include "intrinsics/cuda.cuh"

// To global memory, as one instruction. The compiler sometimes splits an assignment into four.
DEVICE void store_piece(void* to, const Piece& piece) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(piece.words[0]),
               "r"(piece.words[1]), "r"(piece.words[2]), "r"(piece.words[3]));
}

// Clusters

DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Returns the old value.
DEVICE int global_increment(int* counter) { return atomicAdd(counter, 1); }

// Barriers in shared memory. A phase ends when its arrivals and its expected bytes are all in.

using Barrier = u64;

DEVICE void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals));
}

// Shows new barriers to the copy engine and the cluster, once a barrier of threads follows.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async;" ::: "memory");
}

DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// With no branch, after which the compiler might take a wave's lanes for divergent.
DEVICE void arrive_if(Barrier* barrier, bool condition) {
  asm volatile(
      "{\n.reg .pred go;\nsetp.ne.b32 go, %1, 0;\n@go mbarrier.arrive.shared.b64 _, [%0];\n}" ::"r"(
          shared_address(barrier)),
      "r"(int(condition))
      : "memory");
}

// Arrives at the same barrier in block `rank` of the cluster.
DEVICE void arrive_at(Barrier* barrier, int rank) {
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(shared_address(barrier)),
      "r"(rank)
      : "memory");
}

DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// Stores to the same place in block `rank` of the cluster, and counts the bytes at its `barrier`.
DEVICE void send_to(int* place, int value, Barrier* barrier, int rank) {
  asm volatile(
      "{\n.reg .b32 place, barrier;\nmapa.shared::cluster.u32 place, %0, %3;\n"
      "mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %1, [barrier];\n}" ::"r"(
          shared_address(place)),
      "r"(value), "r"(shared_address(barrier)), "r"(rank)
      : "memory");
}

// Arrives when all this thread's copy_async calls so far have landed.
DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Waits until the barrier's current phase has the other parity.
DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nretry:\nmbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra retry;\n}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// The copy engine

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// How L2 ranks what a copy reads: first in line for eviction, or like anything else.
DEVICE u64 cache_policy(bool evict_first) {
  u64 policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Copies the box at (x, y, z) of a three-axis map to `to` in each of the cluster's kBlocks blocks,
// and counts its bytes at `barrier` in each.
template <int kBlocks>
DEVICE void copy_box(Piece* to, const TensorMap* map, int x, int y, int z, Barrier* barrier,
                     u64 policy) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
            shared_address(to)),
        "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)),
        "h"(static_cast<u16>((1 << kBlocks) - 1)), "l"(policy)
        : "memory");
  }
}

// The same for bytes that lie together. Their number and both addresses are multiples of 16.
template <int kBlocks>
DEVICE void copy_bytes(void* to, const void* from, int bytes, Barrier* barrier, u64 policy) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier)),
        "h"(static_cast<u16>((1 << kBlocks) - 1)), "l"(policy)
        : "memory");
  }
}

// Warpgroups: four waves that share registers and matrix instructions.

// A barrier of some of the block's waves. Each such team must use its own number, from 0 to 14.
template <int kTeamThreads>
DEVICE void team_barrier(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kTeamThreads) : "memory");
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An operand in shared memory: rows of 128 bytes under the 128-byte swizzle. Adding n to the result
// moves its start on by n pieces.
DEVICE u64 describe_operand(const Piece* start) {
  constexpr u64 kSwizzle128 = 1ull << 62;
  constexpr u64 kPiecesInEightRows = 64;
  return kSwizzle128 | kPiecesInEightRows << 32 | 1 << 16 | (shared_address(start) & 0x3ffff) >> 4;
}

// Orders threads' accesses to shared memory, copy_async's too, before those of the matrix unit and
// the copy engine, which take another path to it.
DEVICE void fence_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wait_for_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of `sum` across the waits above.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void pin(u32& pair) { asm volatile("" : "+r"(pair)::"memory"); }

// Starts sums (64 x kWidth) = a (64 x 32 bytes) * b (kWidth x 32 bytes) transposed, plus the old
// sums if `accumulate`. The compiler prints a definition for each width that a schedule uses.
template <Format kFormat, int kWidth>
DEVICE void multiply_async(float* sums, u64 a, u64 b, bool accumulate);
// The same, where each wave has its 16 lines of `a` in four registers, as mma.sync takes them.
template <Format kFormat, int kWidth>
DEVICE void multiply_async(float* sums, const u32* a, u64 b, bool accumulate);

#define EIGHT_SUMS(i)                                                                        \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define WGMMA_64X64X16(type)                                                                     \
  asm volatile(                                                                                  \
      "{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, %37, 0;\n"                             \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "  \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, " \
      "%36, accumulate, 1, 1, %38;\n}"                                                           \
      : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)),                \
        "n"(int(kTransposed)))

// The same at a width of 64. If kTransposed, `b` is 16 rows of 128 bytes, one for each k.
template <Format kFormat, bool kTransposed>
DEVICE void multiply_64_async(float* sums, const u32* a, u64 b, bool accumulate) {
  if constexpr (kFormat == Format::F16) {
    WGMMA_64X64X16("f16");
  } else {
    WGMMA_64X64X16("bf16");
  }
}

#define WGMMA_64X72X16(type)                                                                    \
  asm volatile(                                                                                 \
      "wgmma.mma_async.sync.aligned.m64n72k16.f32." type "." type                               \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35}, "  \
      "{%36, %37, %38, %39}, %40, 1, 1, 1, 1;"                                                  \
      : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24), "+f"(more[0]),            \
        "+f"(more[1]), "+f"(more[2]), "+f"(more[3])                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(both))

// Adds a transposed product to `sums`, and in the same instruction adds to `more` that with the
// first 8 columns of `more_b`, which lies further on in shared memory.
template <Format kFormat>
DEVICE void multiply_72_async(float* sums, float* more, const u32* a, u64 b, u64 more_b) {
  const u64 both = b >> 32 << 32 | u32(u32(b) + ((u32(more_b) - u32(b) - 1) << 16));
  if constexpr (kFormat == Format::F16) {
    WGMMA_64X72X16("f16");
  } else {
    WGMMA_64X72X16("bf16");
  }
}

// The reverse of load_matrices, but that each matrix is transposed on the way.
DEVICE void store_matrices_transposed(Piece* row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}
