// The rest of templates/device/intrinsics/hip.cuh, over calls.h.

DEVICE int uniform(int value) {
  if (shuffle(value, 0) != value) emulate_fault("the lanes of a wave hold different values");
  return value;
}

DEVICE Piece load_piece(const void* from, bool wanted) {
  if (!wanted) return {};
  if (u64(from) % 16 != 0) emulate_fault("a wide load is misaligned");
  return *reinterpret_cast<const Piece*>(from);
}

template <Format kFormat>
DEVICE void multiply_16x16x16(float (&sums)[4], const u32* a, const u32* b) {
  emulate_mfma(kFormat == Format::BF16, sums, a, b);
}
