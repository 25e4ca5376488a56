// The rest of templates/dot/hip.cuh, over calls.h.

template <Format kFormat>
DEVICE void multiply_16x16x16(float (&sums)[4], const u32* a, const u32* b) {
  emulate_mfma(kFormat == Format::BF16, sums, a, b);
}
