// The rest of templates/device/intrinsics/cuda.cuh, over calls.h.

DEVICE u32 shared_address(const void* pointer) { return emulate_shared_address(pointer); }

DEVICE void copy_async(Piece* to, const void* from, int bytes) {
  emulate_copy_async(to, from, bytes, sizeof(Piece));
}

DEVICE void copy_async(u32* to, const void* from, int bytes) {
  emulate_copy_async(to, from, bytes, sizeof(u32));
}

// It rounds twice, which is the same for all that is asked of it: products, and exact sums.
template <Format kFormat>
DEVICE u32 fused_pairs(u32 a, u32 b, u32 c) {
  const auto widen = [](u16 bits) {
    return kFormat == Format::BF16 ? float_of(u32(bits) << 16) : widen_f16(bits);
  };
  return round_pair<kFormat>(fused_multiply_add(widen(a), widen(b), widen(c)),
                             fused_multiply_add(widen(a >> 16), widen(b >> 16), widen(c >> 16)));
}

DEVICE u32 or_of_lanes(u32 bits) {
  if (lanes_where(bits != 0) == 0) return 0;
  for (int other = 1; other < kWave; other *= 2)
    bits |= shuffle(bits, thread_index() % kWave ^ other);
  return bits;
}

DEVICE u32 high_half_twice(u32 word) { return (word >> 16) * 0x10001; }
DEVICE u32 and_or(u32 a, u32 b, u32 c) { return (a & b) | c; }

DEVICE u32 pick_bytes(u32 low, u32 high, u32 order) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= u32(u8((u64(high) << 32 | low) >> (order >> 4 * i & 7) * 8)) << 8 * i;
  return picked;
}

DEVICE void prefetch(const void*, int) {}
DEVICE void commit_copies() { emulate_commit_copies(); }

template <int kPending>
DEVICE void wait_for_copies() {
  emulate_wait_for_copies(kPending);
}

DEVICE void load_matrices(u32 (&to)[4], const Piece* row) { emulate_load_matrices(to, row); }

DEVICE void load_matrices_transposed(u32 (&to)[4], const Piece* row) {
  emulate_load_matrices_transposed(to, row);
}

template <Format kFormat>
DEVICE void multiply_16x8x16(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  const u32 b[2] = {b_low, b_high};
  emulate_mma(kFormat == Format::BF16, sums, a, b);
}
