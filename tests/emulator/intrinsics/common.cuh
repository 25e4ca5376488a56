// The named intrinsics that every vendor has, over calls.h. The emulator defines kWave.

#define DEVICE inline

// Templates are compiled with checks of alignment and of array bounds, which end up here.
extern "C" void __ubsan_handle_type_mismatch_minimal_abort() {
  emulate_fault("a misaligned access");
}
extern "C" void __ubsan_handle_out_of_bounds_minimal_abort() {
  emulate_fault("an index is outside its array");
}

// The emulator knows which thread is running.
DEVICE void enter(const void*) {}

DEVICE int thread_index() { return emulate_thread_index(); }
DEVICE int block_index() { return emulate_block_index(); }
DEVICE int block_count() { return emulate_block_count(); }
DEVICE void block_barrier() { emulate_block_barrier(); }
DEVICE void wave_barrier() { emulate_wave_barrier(); }
DEVICE int shuffle(int value, int lane) { return emulate_shuffle(value, lane); }
DEVICE u64 lanes_where(bool vote) { return emulate_ballot(vote); }
DEVICE int count_ones(u64 mask) { return __builtin_popcountll(mask); }

DEVICE void wait_for_predecessor() { emulate_wait_for_predecessor(); }
DEVICE void release_successor() { emulate_release_successor(); }

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
DEVICE float approximate_exp2(float x) { return emulate_exp2(x); }
DEVICE float minimum(float a, float b) { return __builtin_elementwise_minimum(a, b); }
DEVICE float maximum(float a, float b) { return __builtin_elementwise_maximum(a, b); }
DEVICE float widen_f16(u16 bits) { return emulate_widen_f16(bits); }

template <Format kFormat>
DEVICE u32 round_pair(float low, float high) {
  constexpr bool kBf16 = kFormat == Format::BF16;
  return emulate_narrow(low, kBf16) | u32(emulate_narrow(high, kBf16)) << 16;
}

DEVICE u32 multiply_f16_pairs(u32 a, u32 b) {
  return round_pair<Format::F16>(widen_f16(a) * widen_f16(b),
                                 widen_f16(a >> 16) * widen_f16(b >> 16));
}

template <typename Layout>
DEVICE Layout& shared_memory() {
  return *static_cast<Layout*>(emulate_shared_memory(sizeof(Layout)));
}

DEVICE int shared_increment(int* counter) { return emulate_shared_increment(counter); }
