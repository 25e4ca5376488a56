// The rest of templates/device/intrinsics/cuda.cuh, over calls.h.

DEVICE u32 shared_address(const void* pointer) { return emulate_shared_address(pointer); }

DEVICE void copy_async(Piece* to, const void* from, int bytes) {
  emulate_copy_async(to, from, bytes);
}

DEVICE void prefetch(const void*, int) {}
DEVICE void commit_copies() { emulate_commit_copies(); }

template <int kPending>
DEVICE void wait_for_copies() {
  emulate_wait_for_copies(kPending);
}

DEVICE void load_matrices(u32 (&to)[4], const Piece* row) { emulate_load_matrices(to, row); }

template <Format kFormat>
DEVICE void multiply_16x8x16(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  const u32 b[2] = {b_low, b_high};
  emulate_mma(kFormat == Format::BF16, sums, a, b);
}
