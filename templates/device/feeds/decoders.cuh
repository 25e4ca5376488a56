// Each decoder turns a run of 32 encoded elements in shared memory into their exact values, as
// language/decode.cpp defines them. Lane r of four gets the pairs that start at 8j + 2r.
//
//   read(line, k, j)          pair j of the run that starts at k, counted from the step's start
//   mend(lines, k, pairs)     corrects what read() gave for each of some lines
#pragma once

#include "pairs.cuh"
#include "tile.cuh"

constexpr int kRunElements = 32;
constexpr int kRunPairs = 4;  // Of one lane.

DEVICE u32 run_lane() { return lane_index() % 4; }

template <typename Config>
struct NoDecoder {
  static constexpr Format kFormat = Config::Product::kFormat;

  template <typename Line>
  DEVICE static u32 read(const Line&, int /*k*/, int /*j*/) {
    return 0;
  }
  template <typename Line, int kLines>
  DEVICE static void mend(const Line (&)[kLines], int /*k*/, u32 (&)[kLines][kRunPairs]) {}

 protected:
  // A pair of 4-bit codes, each in the low bits of its half.
  template <typename Line>
  DEVICE static u32 from_byte(const Line& line, int k, int j) {
    return line.template window<u8, 0>()[k / 2 + 4 * j + run_lane()] * 0x1001u & 15 * kBothHalves;
  }
  template <typename Line>
  DEVICE static u32 own_word(const Line& line, int first) {
    return line.template window<u32, 0>()[first + run_lane()];
  }

  // From 128 on, or 1,024 in f16, a float's low bits count whole numbers.
  DEVICE static u32 whole_numbers(u32 codes, u32 offset) {
    constexpr u32 kFloor = (kFormat == Format::BF16 ? 0x4300 : 0x6400) * kBothHalves;
    return subtract_pairs<kFormat>(codes | kFloor, kFloor + offset * kBothHalves);
  }

  // The codes have their signs at bit 15, and the rest at bits 6 to 8. In a float's lowest exponent
  // bits a code is too small by the difference of the biases, subnormal or not.
  DEVICE static u32 small_floats(u32 codes) {
    constexpr u32 kFields = 0x01c0 * kBothHalves;
    if constexpr (kFormat == Format::BF16) {
      return multiply_pairs<kFormat>(codes & (kSigns | kFields), 0x7e80 * kBothHalves);  // 2^126
    }
    return multiply_pairs<kFormat>((codes & kSigns) | (codes & kFields) << 3,
                                   0x7400 * kBothHalves);  // 2^14
  }
};

template <typename Config>
struct E2m1Bytes : NoDecoder<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return E2m1Bytes::small_floats(E2m1Bytes::from_byte(line, k, j) * (1 << 12 | 1 << 6));
  }
};

template <typename Config>
struct U4Bytes : NoDecoder<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return U4Bytes::whole_numbers(U4Bytes::from_byte(line, k, j), 0);
  }
};

template <typename Config>
struct I4Bytes : NoDecoder<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return I4Bytes::whole_numbers(I4Bytes::from_byte(line, k, j) ^ 8 * kBothHalves, 8);
  }
};

template <typename Config>
struct PackedU4 : NoDecoder<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return PackedU4::whole_numbers(PackedU4::own_word(line, k / 8) >> 4 * j & 15 * kBothHalves, 0);
  }
};

template <typename Config>
struct PackedE2m1 : NoDecoder<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    const u32 word = PackedE2m1::own_word(line, k / 8);
    if (j < 3) return PackedE2m1::small_floats(word << 3 * j);
    return PackedE2m1::small_floats((word << 1 & kSigns) | (word >> 3 & 0x0180 * kBothHalves) |
                                    (word >> 7 & 0x0040 * kBothHalves));
  }
};

template <typename Config>
struct PackedBf16 : NoDecoder<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    const int first = k / kRunElements * 12;
    const u32 low = PackedBf16::own_word(line, first + j / 2 * 4);
    const u32 codes = PackedBf16::own_word(line, first + 8);
    const u32 base = minimum(int(header(line, k) & 127), 120) * 0x01010101u;
    const u32 high = ((j < 2 ? codes : codes >> 4 | codes << 28) & 0x87878787) + base;
    return pick_bytes(low, high, j % 2 == 0 ? 0x5140 : 0x7362);
  }

  // Few headers have more than a base, so one test spares all the lines.
  template <typename Line, int kLines>
  DEVICE static void mend(const Line (&lines)[kLines], int k, u32 (&pairs)[kLines][kRunPairs]) {
    u32 all = 0;
#pragma unroll
    for (const Line& line : lines) all |= header(line, k);
    if (lanes_where(all > 127) == 0) return;
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      if (lanes_where(header(lines[i], k) > 127) == 0) continue;
      const u32 word = fixes(lines[i], k);
#pragma unroll
      for (int j = 0; j < kRunPairs; ++j) pairs[i][j] ^= (word >> 4 * j & 15 * kBothHalves) << 11;
    }
    wave_barrier();
  }

 private:
  template <typename Line>
  DEVICE static u32 header(const Line& line, int k) {
    return line.template at<u32, 1>(line.first + k);
  }

  // What flips the four highest exponent bits of the lane's elements, laid out as a PackedU4.
  template <typename Line>
  DEVICE static u32 fixes(const Line& line, int k) {
    const u32 word = header(line, k);
    const u32 run = (line.first + k) % 128;
    if (word >> 31) return line.product->escape(line, word >> 7 & 0xffffff, run / 8 + run_lane());
    u32 found = 0;
#pragma unroll
    for (int first = 7; first <= 18; first += 11) {
      const u32 patch = word >> first;
      if ((patch & 0x66) != run + 2 * run_lane()) continue;
      found ^= (patch >> 7 & 15) << (patch / 8 % 4 * 4 + patch % 2 * 16);
    }
    return found;
  }
};
