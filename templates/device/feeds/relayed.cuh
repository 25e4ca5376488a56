// Feeds MFMA an operand by way of registers: a step is fetched into them while the one before is
// multiplied, and then stored to shared memory (LDS). 8-bit floats widen to f16 as they are stored.
#pragma once

#include "feeds/lines.cuh"
#include "float8.cuh"
#include "intrinsics/hip.cuh"

template <typename Config, typename Lines>
class RelayedFeed {
  using Product = ProductOf<Config>;
  static constexpr int kElementBytes = sizeof(typename Product::Element);
  // A panel's line spans the 32 banks once.
  static constexpr int kLineElements = 64;
  static constexpr int kLinePairs = 8;
  static constexpr int kQuads = Product::kPieceElements / 4;  // That a fetched piece makes.

 public:
  static constexpr int kPanels = Config::kDepth / kLineElements;

  // A lane's quads for two MFMAs in a row, which lie 16 elements apart, so that one wide read gets
  // both and k keeps its order.
  struct alignas(16) QuadPair {
    Quad quads[2];
  };

  // One step in shared memory.
  using Buffer = QuadPair[kPanels][Lines::kMost][kLinePairs];

  DEVICE explicit RelayedFeed(const Lines& lines) : product_(lines.product), own_(lines) {
#pragma unroll
    for (int pass = 0; pass < Own::kPasses; ++pass) {
      if (own_.line(pass) >= own_.count) own_.starts[pass] = nullptr;
    }
  }

  DEVICE void fetch(int step) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int k = first_k(step, panel);
#pragma unroll
      for (int pass = 0; pass < Own::kPasses; ++pass) {
        const int wanted = own_.starts[pass] ? piece_length<Config>(product_, k) : 0;
        const auto* from = advance(own_.starts[pass], k * own_.stride);
        if constexpr (Lines::kAligned) {
          pieces_[panel][pass] = load_piece(from, wanted > 0);
        } else {
          pieces_[panel][pass] = read_piece(from, own_.stride, wanted);
        }
      }
    }
  }

  // The step must be the one that was fetched last.
  DEVICE void store(Buffer& to, int step) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int length = piece_length<Config>(product_, first_k(step, panel));
#pragma unroll
      for (int pass = 0; pass < Own::kPasses; ++pass) {
        const int line = own_.line(pass);
        if (Lines::kMost % Own::kPerPass != 0 && line >= Lines::kMost) break;
        const Piece value = first_elements(pieces_[panel][pass], length);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
          const int quad = kQuads * own_.piece() + i;
          QuadPair& pair = to[panel][line][swizzle(line, quad / 8 * 4 + quad % 4)];
          pair.quads[quad / 4 % 2] = quad_of(value, i);
        }
      }
    }
  }

  // Of the 32 elements of a line from `k` on, this quad of each half.
  DEVICE static QuadPair read(const Buffer& from, int line, int k, int quad) {
    return from[k / kLineElements][line][swizzle(line, k % kLineElements / 8 + quad)];
  }

 protected:
  using Own = OwnLines<Config, Lines, kLineElements / Product::kPieceElements>;

  DEVICE static int first_k(int step, int panel) {
    return step * Config::kDepth + panel * kLineElements + Own::piece() * Product::kPieceElements;
  }

  // An aligned piece never crosses a page, so the last one is read whole and cut here.
  DEVICE static Piece first_elements(Piece value, int count) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bytes = count * kElementBytes - 4 * i;
      if (Lines::kAligned && bytes < 4) value.words[i] &= (1u << 8 * maximum(bytes, 0)) - 1;
    }
    return value;
  }

  DEVICE static Quad quad_of(const Piece& value, int index) {
    if constexpr (kElementBytes == 2) return {value.words[2 * index], value.words[2 * index + 1]};
    const u32 codes = value.words[index];
    return {widen_codes<Product::kFormat>(codes), widen_codes<Product::kFormat>(codes >> 16)};
  }

  const Product& product_;
  Own own_;
  Piece pieces_[kPanels][Own::kPasses];
};

// Computed weights have no addresses.
template <typename Config>
struct FormulaLines : WeightLines<Config> {
  DEVICE i64 stride() const { return 0; }
  DEVICE const typename Config::Product::Element* start(int /*line*/) const { return nullptr; }
};

// It computes each piece as it fetches it, from codes and scales in global memory.
template <typename Config>
class RelayedFormula : public RelayedFeed<Config, FormulaLines<Config>> {
 public:
  DEVICE explicit RelayedFormula(const WeightLines<Config>& lines)
      : RelayedFeed<Config, FormulaLines<Config>>({lines}), tile_(lines.tile) {}

  DEVICE void fetch(int step) {
    using Own = typename RelayedFormula::Own;
    const ProductOf<Config>& product = this->product_;
#pragma unroll
    for (int i = 0; i < RelayedFormula::kPanels * Own::kPasses; ++i) {
      const int panel = i / Own::kPasses;
      const int number = Own::line(i % Own::kPasses);
      const Line line{Patch<Config>::dot_of(number), tile_.group,
                      tile_.column + Patch<Config>::column_of(number)};
      const u32 first = RelayedFormula::first_k(step, panel);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        this->pieces_[panel][i % Own::kPasses].words[j] =
            product.weight_pair(line, first & ~15u, first + 2 * j, 0) &
            existing_pair(product.depth() - int(first + 2 * j));
      }
    }
  }

 private:
  struct Line {
    int dot;
    int group;
    int column;
  };

  Tile tile_;
};

template <typename Config>
using RelayedWeights = RelayedFeed<Config, WeightLines<Config>>;
template <typename Config>
using RelayedInputs = RelayedFeed<Config, InputLines<Config>>;
