// One lane's share of a step of computed weights: two lines of each of kSlices slices of 16, in the
// registers that a matrix instruction takes them from.
#pragma once

#include "feeds/windows.cuh"

// LineOf counts through the lane's lines.
template <typename Config, int kSlices, typename LineOf>
class FormulaStep {
  using Product = ProductOf<Config>;
  using Decoder = typename Config::Decoder;
  using Line = typename LineOf::Line;
  static constexpr int kLines = 2 * kSlices;
  static constexpr int kInstructionDepth = 16;
  static constexpr bool kHasPowers = Product::kPowerStream >= 0;

 public:
  // A run is odd if its decoder must mend it, or if one of its powers of two is large. Few are, so
  // the wave looks for them once, with each of a line's four lanes on another line.
  static constexpr bool kHasOddRuns = Decoder::kHasOddRuns || kHasPowers;

  DEVICE explicit FormulaStep(const LineOf& line_of) : line_of_(line_of) {
    if constexpr (kHasOddRuns) {
      const int own = run_lane() % kLines;
#pragma unroll
      for (int i = 0; i < kLines; i += 4) odd_ |= odd_runs_of(line_of(i + own));
      odd_ = or_of_lanes(odd_ << own);
    }
  }

  // For code that knows them already.
  DEVICE FormulaStep(const LineOf& line_of, u32 odd_runs) : line_of_(line_of), odd_(odd_runs) {}

  DEVICE u32 odd_runs() const { return odd_; }
  DEVICE FormulaStep usual() const { return {line_of_, 0}; }

  // The operands of kCount instructions on each slice, from element k of the step on. With kSkips,
  // the caller doesn't ask if they all lie past the end of k.
  template <bool kSkips, int kCount>
  DEVICE void compute(u32 (&to)[kSlices][kCount][4], int k) const {
    constexpr int kDepth = kCount * kInstructionDepth;
    const u32 runs = ~0u >> (32 - 4 * ceil_div(kDepth, kRunElements));
    const u32 odd = odd_ & runs << k / kRunElements * 4;
    if constexpr (kHasPowers) {
      // The usual weights are made while the wave finds out whether they will do.
      set_each(to, k, [&](const Line& line, int place, u32) {
        return Decoder::times_small_power(
            read(line, place), line.template at<u8, Product::kPowerStream>(line.first + place));
      });
      if (odd != 0) {
        wave_barrier();  // The codes are read again, or else they would all stay in registers.
        by_formula(to, k, 0);
      }
    } else {
      by_formula(to, k, odd);
    }

    const int depth = line_of_(0).product->depth();
    const int first = line_of_(0).first;
    if (Config::kWholeSteps || (kSkips && depth % kDepth == 0) ||
        k + kDepth <= depth % Config::kDepth || first + k + kDepth <= depth) {
      return;
    }
    // The formula of no codes needn't be zero.
    set_each(to, k, [&](const Line&, int place, u32 pair) {
      return pair & existing_pair(depth - int(first + place + 2 * run_lane()));
    });
  }

 private:
  DEVICE static u32 odd_runs_of(const Line& line) {
    if constexpr (kHasPowers) {
      u32 all = 0;
#pragma unroll
      for (int k = 0; k < Config::kDepth; k += Config::kWindows[Product::kPowerStream].run) {
        all |= line.template at<u8, Product::kPowerStream>(line.first + k);
      }
      return all >= 128 ? kEveryRun : 0;
    } else {
      return Decoder::odd_runs(line);
    }
  }

  // The lane's pair among the eight elements from `place` on.
  DEVICE static u32 read(const Line& line, int place) {
    return Decoder::read(line, place / kRunElements * kRunElements, place % kRunElements / 8);
  }

  template <int kCount>
  DEVICE static u32& pair_of(u32 (&to)[kSlices][kCount][4], int line, int octet) {
    return to[line / 2][octet / 2][octet % 2 * 2 + line % 2];
  }

  // `make` gets a pair's line, its place in the step, and what it has held so far.
  template <int kCount, typename Make>
  DEVICE void set_each(u32 (&to)[kSlices][kCount][4], int k, Make make) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount * kLines; ++i) {
      u32& pair = pair_of(to, i % kLines, i / kLines);
      pair = make(line_of_(i % kLines), k + i / kLines * 8, pair);
    }
  }

  template <int kCount>
  DEVICE void by_formula(u32 (&to)[kSlices][kCount][4], int k, u32 odd) const {
    set_each(to, k, [&](const Line& line, int place, u32) { return read(line, place); });
    if constexpr (Decoder::kHasOddRuns) {
#pragma unroll 1
      for (; odd != 0; odd &= odd - 1) mend(to, k, count_ones(~odd & (odd - 1)));
    }
    set_each(to, k, [&](const Line& line, int place, u32 codes) {
      return line.product->weight_pair(line, line.first + place / 16 * 16,
                                       line.first + place + 2 * run_lane(), codes);
    });
  }

  // Does what one bit of odd_ asks for. Choosing the registers at run time keeps it short.
  template <int kCount>
  DEVICE void mend(u32 (&to)[kSlices][kCount][4], int k, u32 bit) const {
#pragma unroll
    for (int first = 0; first < kLines; first += 4) {
      const u32 fixes = Decoder::fixes(line_of_(first + bit % 4), bit / 4 * kRunElements);
#pragma unroll
      for (int i = 0; i < 2 * kCount * minimum(kLines, 4); ++i) {
        const int line = i / (2 * kCount);
        const int octet = k / 8 + i % (2 * kCount);
        const u32 flips = (fixes >> octet % 4 * 4 & 15 * kBothHalves) << 11;
        if (bit == octet / 4 * 4 + line) pair_of(to, first + line, i % (2 * kCount)) ^= flips;
      }
    }
    wave_barrier();
  }

  LineOf line_of_;
  u32 odd_ = 0;  // Bit 4n + i is for the nth run of the lines i, i + 4 and so on, in any lane.
};
