// Each decoder turns a run of 32 encoded elements in shared memory into their exact values, as
// language/decode.cpp defines them. Lane r of four gets the pairs that start at 8j + 2r.
//
//   read(line, k, j)    pair j of the run that starts at k, counted from the step's start
//   value(pair)         the exact values of what read() gave, which a formula may get another way
//   odd_runs(line)      bit 4n is set if read() isn't enough for the step's nth run,
//   fixes(line, k)      and this, laid out as a PackedU4, then flips its four highest exponent bits
#pragma once

#include "pairs.cuh"
#include "tile.cuh"

constexpr int kRunElements = 32;
constexpr u32 kEveryRun = 0x11111111;

DEVICE u32 run_lane() { return lane_index() % 4; }

template <typename Config>
struct NoDecoder {
  static constexpr Format kFormat = Config::Product::kFormat;
  static constexpr bool kHasOddRuns = false;

  template <typename Line>
  DEVICE static u32 read(const Line&, int /*k*/, int /*j*/) {
    return 0;
  }
  DEVICE static u32 value(u32 pair) { return pair; }

 protected:
  // A pair of 4-bit codes, each in the low bits of its half, among other bits.
  template <typename Line>
  DEVICE static u32 from_byte(const Line& line, int k, int j) {
    return line.template run<u8, 0>(k / kRunElements)[4 * j + run_lane()] * 0x1001u;
  }
  template <typename Line>
  DEVICE static u32 own_word(const Line& line, int k, int first = 0) {
    return line.template run<u32, 0>(k / kRunElements)[first + run_lane()];
  }
};

// From 128 on, or 1,024 in f16, a float's low bits count whole numbers. Each code is kBias too
// great.
template <typename Config, int kBias>
struct WholeNumbers : NoDecoder<Config> {
  using NoDecoder<Config>::kFormat;
  static constexpr u32 kFloor = (kFormat == Format::BF16 ? 0x4300 : 0x6400) * kBothHalves;

  // `less` is from 0 to 64.
  DEVICE static u32 value(u32 pair, u32 less = 0) {
    return subtract_pairs<kFormat>(pair, kFloor + (kBias + less) * kBothHalves);
  }

 protected:
  DEVICE static u32 placed(u32 codes) { return and_or(codes, 15 * kBothHalves, kFloor); }
};

// In a float's lowest exponent bits a code is too small by the difference of the biases, subnormal
// or not.
template <typename Config>
struct SmallFloats : NoDecoder<Config> {
  using NoDecoder<Config>::kFormat;

  DEVICE static u32 value(u32 pair) {
    return multiply_pairs<kFormat>(  // By 2^126 or 2^14.
        pair, (kFormat == Format::BF16 ? 0x7e80 : 0x7400) * kBothHalves);
  }

  // In bf16, the values times an e8m0 below 128. One factor then holds it and that difference.
  DEVICE static u32 times_small_power(u32 pair, u32 e8m0) {
    return multiply_pairs<kFormat>(pair, (e8m0 + 126) * (kBothHalves << 7));
  }

 protected:
  // The codes have their signs at bit 15, and the rest at bits 6 to 8.
  DEVICE static u32 placed(u32 codes) {
    constexpr u32 kFields = 0x01c0 * kBothHalves;
    if constexpr (kFormat == Format::BF16) return codes & (kSigns | kFields);
    return (codes & kSigns) | (codes & kFields) << 3;
  }
};

template <typename Config>
struct E2m1Bytes : SmallFloats<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    const u32 codes = E2m1Bytes::from_byte(line, k, j) & 15 * kBothHalves;
    return E2m1Bytes::placed(codes * (1 << 12 | 1 << 6));
  }
};

template <typename Config>
struct U4Bytes : WholeNumbers<Config, 0> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return U4Bytes::placed(U4Bytes::from_byte(line, k, j));
  }
};

template <typename Config>
struct I4Bytes : WholeNumbers<Config, 8> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return I4Bytes::placed(I4Bytes::from_byte(line, k, j) ^ 8 * kBothHalves);
  }
};

template <typename Config>
struct PackedU4 : WholeNumbers<Config, 0> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    return PackedU4::placed(PackedU4::own_word(line, k) >> 4 * j);
  }
};

template <typename Config>
struct PackedE2m1 : SmallFloats<Config> {
  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    const u32 word = PackedE2m1::own_word(line, k);
    if (j < 2) return PackedE2m1::placed(word << 3 * j);
    const u32 turned = word << 6 | word >> 26;
    return PackedE2m1::placed(j == 2 ? turned : (turned & 0x1b * kBothHalves) * 0x888);
  }
};

template <typename Config>
struct PackedBf16 : NoDecoder<Config> {
  static constexpr bool kHasOddRuns = true;

  template <typename Line>
  DEVICE static u32 read(const Line& line, int k, int j) {
    const u32 low = PackedBf16::own_word(line, k, j / 2 * 4);
    const u32 codes = PackedBf16::own_word(line, k, 8);
    const u32 base = minimum(int(header(line, k) & 127), 120) * 0x01010101u;
    const u32 high = ((j < 2 ? codes : codes >> 4 | codes << 28) & 0x87878787) + base;
    return pick_bytes(low, high, j % 2 == 0 ? 0x5140 : 0x7362);
  }

  template <typename Line>
  DEVICE static u32 odd_runs(const Line& line) {
    u32 runs = 0;
#pragma unroll
    for (int k = 0; k < Config::kDepth; k += kHeaderElements) {
      const u32 word = header(line, k);
      u32 own = word >> 31 ? kEveryRun >> 16 : 0;
#pragma unroll
      for (int first = 7; first <= 18; first += 11) {
        own |= u32((word >> first >> 7 & 15) != 0) << (word >> first >> 3 & 12);
      }
      runs |= own << k / 8;
    }
    return Config::kDepth < kHeaderElements ? runs >> line.first % kHeaderElements / 8 & 0xff
                                            : runs;
  }

  template <typename Line>
  DEVICE static u32 fixes(const Line& line, int k) {
    const u32 word = header(line, k);
    const u32 run = (line.first + k) % kHeaderElements;
    if (word >> 31) return line.product->escape(line, word >> 7 & 0xffffff, run / 8 + run_lane());
    u32 found = 0;
#pragma unroll
    for (int first = 7; first <= 18; first += 11) {
      const u32 patch = word >> first;
      const u32 placed = (patch >> 7 & 15) << (patch / 8 % 4 * 4 + patch % 2 * 16);
      found ^= (patch & 0x66) == run + 2 * run_lane() ? placed : 0;
    }
    return found;
  }

 private:
  static constexpr int kHeaderElements = 128;

  template <typename Line>
  DEVICE static u32 header(const Line& line, int k) {
    return line.template at<u32, 1>(line.first + k);
  }
};
