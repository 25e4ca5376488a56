// Named intrinsics for AMD's CDNA GPUs. The tests replace this file with an emulation.
#pragma once

#include "types.cuh"

#define DEVICE __device__ inline __attribute__((always_inline))

constexpr int kWave = 64;

template <typename Element, int kCount>
using Vector = Element __attribute__((ext_vector_type(kCount)));

// Threads

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_count() { return gridDim.x; }
DEVICE void block_barrier() { __syncthreads(); }
DEVICE void wave_barrier() { __builtin_amdgcn_wave_barrier(); }
DEVICE int shuffle(int value, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }
DEVICE u64 lanes_where(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
DEVICE int count_ones(u64 mask) { return __builtin_popcountll(mask); }

// A value that all the wave's lanes hold alike. It moves to a scalar register.
DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Launches don't overlap.

DEVICE void wait_for_predecessor() {}
DEVICE void release_successor() {}

// Scalars

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float square_root(float value) { return sqrtf(value); }

// Good to 1 ulp, and 0 below 2^-126.
DEVICE float approximate_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

// A NaN operand gives NaN, and -0 is less than +0.
DEVICE float minimum(float a, float b) {
  if (a == b) return float_of(bits_of(a) | bits_of(b));
  return a < b || a != a ? a : b;
}

DEVICE float maximum(float a, float b) {
  if (a == b) return float_of(bits_of(a) & bits_of(b));
  return a > b || a != a ? a : b;
}

DEVICE float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

template <Format kFormat>
DEVICE u32 round_to_nearest(float value) {
  if constexpr (kFormat == Format::F16) {
    // Else the compiler fuses a product with this rounding, into an instruction that loses -0.
    asm("" : "+v"(value));
    return __builtin_bit_cast(u16, static_cast<_Float16>(value));
  } else {
    const u32 bits = bits_of(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

template <Format kFormat>
DEVICE u32 round_pair(float low, float high) {
  return round_to_nearest<kFormat>(low) | round_to_nearest<kFormat>(high) << 16;
}

DEVICE u32 multiply_f16_pairs(u32 a, u32 b) {
  using Pair = Vector<_Float16, 2>;
  return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}

// Memory

template <typename Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ Piece shared_pieces[];
  return *reinterpret_cast<Layout*>(shared_pieces);
}

// Returns the old value.
DEVICE int shared_increment(int* counter) { return atomicAdd(counter, 1); }

// From an aligned address if `wanted`, and else zeros, with no branch. A load that might be from
// shared memory would hold up every wait for shared memory, so this one says that it isn't.
DEVICE Piece load_piece(const void* from, bool wanted) {
  using Global = const Vector<u32, 4> __attribute__((address_space(1)));
  static __device__ Piece zeros;
  return __builtin_bit_cast(Piece, *(wanted ? (Global*)from : (Global*)&zeros));
}

// The matrix unit

// sums (16x16) += a (16x16) * b (16x16) transposed. Lane 16q + l gives the elements 4q to 4q + 3 of
// line l of each operand, in two words, and holds those rows of column l of the sums.
template <Format kFormat>
DEVICE void multiply_16x16x16(float (&sums)[4], const u32* a, const u32* b) {
  const Vector<u32, 2> left = {a[0], a[1]};
  const Vector<u32, 2> right = {b[0], b[1]};
  Vector<float, 4> total = {sums[0], sums[1], sums[2], sums[3]};
  if constexpr (kFormat == Format::F16) {
    using Quad = Vector<_Float16, 4>;
    total = __builtin_amdgcn_mfma_f32_16x16x16f16(Quad(left), Quad(right), total, 0, 0, 0);
  } else {
    using Quad = Vector<i16, 4>;
    total = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Quad(left), Quad(right), total, 0, 0, 0);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = total[i];
}
