// Named intrinsics for every NVIDIA GPU from sm_80. The tests replace this file with an emulation.
#pragma once

#include "types.cuh"

#define DEVICE __device__ __forceinline__

constexpr int kWave = 32;

// Threads

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }
DEVICE void block_barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __syncwarp(); }
DEVICE int shuffle(int value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u64 lanes_where(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 or_of_lanes(u32 bits) { return __reduce_or_sync(~0u, bits); }
DEVICE int count_ones(u64 mask) { return __popcll(mask); }

// Overlapped launches

DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Scalars

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE float fused_multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float square_root(float value) { return __fsqrt_rn(value); }

// Good to 2 ulps, and 0 below 2^-126.
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A NaN operand gives NaN, and -0 is less than +0.
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two floats to nearest, and packs them.
template <Format kFormat>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kFormat == Format::F16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE u32 multiply_f16_pairs(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// a * b + c on both halves, rounded once. Subnormals count.
template <Format kFormat>
DEVICE u32 fused_pairs(u32 a, u32 b, u32 c) {
  if constexpr (kFormat == Format::F16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Each of the four low digits of `order` picks one of the eight bytes, counting from low's lowest.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 order) { return __byte_perm(low, high, order); }

// In this form, an instruction on pairs can do it as it reads its operand.
DEVICE u32 high_half_twice(u32 word) {
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %0;\nmov.b32 %0, {high, high};\n}"
      : "+r"(word));
  return word;
}

// a & b | c, as one instruction even if two of them are constants.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#if __CUDA_ARCH__ >= 890
#define CONVERTS_E4M3

DEVICE u32 e4m3_pair_to_f16(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

DEVICE u16 round_e4m3_pair(float low, float high) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}
#endif

// Shared memory

template <typename Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return *reinterpret_cast<Layout*>(shared_bytes);
}

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Returns the old value.
DEVICE int shared_increment(int* counter) { return atomicAdd(counter, 1); }

// Starts to copy `bytes`, 16 at most, from an aligned address, and fills the rest with zeros.
DEVICE void copy_async(Piece* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes));
}

// The same for 4 bytes at most. Its neighbours stay in L1 for the next steps.
DEVICE void copy_async(u32* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes));
}

// Brings `pieces` from an aligned address to L2. Whoever writes them later writes them there, so it
// is safe before wait_for_predecessor().
DEVICE void prefetch(const void* from, int pieces) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(pieces * 16));
#endif
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's committed batches but the newest kPending.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The matrix unit

// Four 8x8 matrices. Lane 8m + r gives row r of matrix m, and lane 4r + c gets the elements 2c and
// 2c + 1 of row r of each.
DEVICE void load_matrices(u32 (&to)[4], const Piece* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row)));
}

// The same, but that each matrix is transposed on the way.
DEVICE void load_matrices_transposed(u32 (&to)[4], const Piece* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row)));
}

#define MMA_16X8X16(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

// sums (16x8) += a (16x16) * b (16x8), in the fragments of mma.sync.m16n8k16.
template <Format kFormat>
DEVICE void multiply_16x8x16(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  if constexpr (kFormat == Format::F16) {
    MMA_16X8X16("f16");
  } else {
    MMA_16X8X16("bf16");
  }
}
