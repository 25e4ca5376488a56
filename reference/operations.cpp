#include "reference/operations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "language/fold.h"
#include "reference/vectorize.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/float16.h"
#include "support/float8.h"

namespace isobit::reference {
namespace {

using language::Op;
using language::Type;

constexpr Word kLeastInt = std::numeric_limits<Word>::min();
constexpr Word kGreatestInt = std::numeric_limits<Word>::max();
constexpr Word kQuietNan = 0x7fc00000;

// One operation's operands, with a word for every lane, and the place for its result.
struct Row {
  int size;
  std::array<const Word*, 3> operands;
  Word* result;

  // Applies `function` to the operands, read as T.
  template <typename T, typename Function>
  [[gnu::always_inline]] void each(Function function) const {
    const auto [a, b, c] = operands;
    Word* __restrict out = result;
    for (int i = 0, lanes = size; i < lanes; ++i) {
      if constexpr (std::is_invocable_v<Function, T>) {
        out[i] = write(function(read<T>(a[i])));
      } else if constexpr (std::is_invocable_v<Function, T, T>) {
        out[i] = write(function(read<T>(a[i]), read<T>(b[i])));
      } else {
        out[i] = write(function(read<T>(a[i]), read<T>(b[i]), read<T>(c[i])));
      }
    }
  }

  template <typename T>
  static T read(Word word) {
    if constexpr (std::is_same_v<T, float>) return as_float(word);
    return static_cast<T>(word);
  }

  template <typename T>
  static Word write(T value) {
    if constexpr (std::is_same_v<T, float>) return as_word(value);
    return static_cast<Word>(value);
  }
};

float maximum(float a, float b) {
  if (std::isunordered(a, b)) return as_float(kQuietNan);
  if (a == b) return std::signbit(a) ? b : a;
  return a > b ? a : b;
}

Word bits_of(float value) { return std::isnan(value) ? kQuietNan : as_word(value); }

Word to_int(float value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63F) return kGreatestInt;
  return value < -0x1p63F ? kLeastInt : static_cast<Word>(value);
}

// The table has the significands of one octave. No power lies near a tie, so doubles decide them.
uint16_t exp2_bf16(float x) {
  constexpr int kSteps = 1024;
  static const auto kOctave = [] {
    std::array<uint16_t, kSteps> octave{};
    for (int i = 0; i < kSteps; ++i) {
      octave[i] = static_cast<uint16_t>(std::lround(std::exp2(1.0 * i / kSteps + 7)) - 128);
    }
    return octave;
  }();
  if (std::isnan(x)) return kQuietNan >> 16;
  const auto step = static_cast<int>(std::nearbyint(std::clamp(x, -127.0F, 128.0F) * kSteps));
  const int biased = step + 127 * kSteps;
  return biased < kSteps ? 0 : (biased / kSteps << 7) + kOctave[biased % kSteps];
}

ISOBIT_VECTORIZED void widen(DType from, Row row) {
  const int spare = 64 - 8 * size_of(from);
  if (from == DType::F16) return row.each<uint16_t>([](auto a) { return f16_to_float(a); });
  if (from == DType::BF16) return row.each<uint16_t>([](auto a) { return bf16_to_float(a); });
  if (is_float8(from)) {
    return row.each<uint8_t>(
        [format = format_of(from)](auto a) { return float8_to_float(a, format); });
  }
  if (class_of(from) != DTypeClass::Signed) return row.each<Word>([](Word a) { return a; });
  row.each<Word>([=](Word a) { return a << spare >> spare; });
}

ISOBIT_VECTORIZED void narrow(DType to, Row row) {
  const int spare = 64 - 8 * size_of(to);
  if (to == DType::F16) return row.each<float>([](float a) { return float_to_f16(a); });
  if (to == DType::BF16) return row.each<float>([](float a) { return float_to_bf16(a); });
  if (is_float8(to)) {
    return row.each<float>(
        [format = format_of(to)](float a) { return float_to_float8(a, format); });
  }
  row.each<uint64_t>([=](uint64_t a) { return a << spare >> spare; });
}

ISOBIT_VECTORIZED void on_floats(Op op, Row row) {
  // clang-format off
  switch (op) {
    case Op::ToInt: return row.each<float>([](float a) { return to_int(a); });
    case Op::Bits: return row.each<float>([](float a) { return bits_of(a); });
    case Op::Add: return row.each<float>(std::plus());
    case Op::Sub: return row.each<float>(std::minus());
    case Op::Mul: return row.each<float>(std::multiplies());
    case Op::Div: return row.each<float>(std::divides());
    case Op::Neg: return row.each<float>(std::negate());
    case Op::Abs: return row.each<float>([](float a) { return std::abs(a); });
    case Op::Min: return row.each<float>([](float a, float b) { return -maximum(-a, -b); });
    case Op::Max: return row.each<float>([](float a, float b) { return maximum(a, b); });
    case Op::Fma: return row.each<float>([](auto a, auto b, auto c) { return std::fma(a, b, c); });
    case Op::Sqrt: return row.each<float>([](float a) { return std::sqrt(a); });
    case Op::Exp2: return row.each<float>([](float a) { return exp2_bf16(a); });
    case Op::Less: return row.each<float>(std::less());
    case Op::LessEqual: return row.each<float>(std::less_equal());
    case Op::Equal: return row.each<float>(std::equal_to());
    default: ISOBIT_UNREACHABLE();
  }
  // clang-format on
}

// On Ints and Bools. Unsigned arithmetic is the kind that wraps.
ISOBIT_VECTORIZED void on_integers(Op op, Row row) {
  // clang-format off
  switch (op) {
    case Op::ToFloat: return row.each<Word>([](Word a) { return static_cast<float>(a); });
    case Op::FromBits: return row.each<uint32_t>([](uint32_t a) { return a; });
    case Op::Add: return row.each<uint64_t>(std::plus());
    case Op::Sub: return row.each<uint64_t>(std::minus());
    case Op::Mul: return row.each<uint64_t>(std::multiplies());
    case Op::Neg: return row.each<uint64_t>(std::negate());
    case Op::Abs: return row.each<uint64_t>([](uint64_t a) { return a >> 63 ? -a : a; });
    case Op::Min: return row.each<Word>([](Word a, Word b) { return a < b ? a : b; });
    case Op::Max: return row.each<Word>([](Word a, Word b) { return a > b ? a : b; });
    case Op::Shl: return row.each<Word>([](Word a, Word b) { return a << (b & 63); });
    case Op::Shr: return row.each<Word>([](Word a, Word b) { return a >> (b & 63); });
    case Op::And: return row.each<Word>(std::bit_and());
    case Op::Or: return row.each<Word>(std::bit_or());
    case Op::Xor: return row.each<Word>(std::bit_xor());
    case Op::Not: return row.each<Word>(std::logical_not());
    case Op::Less: return row.each<Word>(std::less());
    case Op::LessEqual: return row.each<Word>(std::less_equal());
    case Op::Equal: return row.each<Word>(std::equal_to());
    case Op::Select: return row.each<Word>([](Word c, Word a, Word b) { return c ? a : b; });
    case Op::Div:
    case Op::Mod:
      return row.each<Word>([=](Word a, Word b) { return language::apply_integer(op, a, b); });
    default: ISOBIT_UNREACHABLE();
  }
  // clang-format on
}

constexpr size_t kGroup = 8;

ISOBIT_VECTORIZED void sum_groups(const float* terms, size_t groups, float* sums) {
  for (size_t group = 0; group < groups; ++group) {
    const float* t = terms + group * kGroup;
    sums[group] = ((t[0] + t[1]) + (t[2] + t[3])) + ((t[4] + t[5]) + (t[6] + t[7]));
  }
}

ISOBIT_VECTORIZED void add_products(std::span<float> totals, const Lanes& included, const Lanes& a,
                                    const Lanes& c) {
  for (int i = 0; i < std::ssize(totals); ++i) {
    if (included[i] != 0) totals[i] = std::fma(as_float(a[i]), as_float(c[i]), totals[i]);
  }
}

Word reduce_integers(Op op, std::span<const Word> terms) {
  if (op == Op::MaxOf) return terms.empty() ? kLeastInt : std::ranges::max(terms);
  uint64_t total = 0;
  for (const Word term : terms) total += static_cast<uint64_t>(term);
  return static_cast<Word>(total);
}

}  // namespace

Lanes apply(const language::Program& program, const language::Node& node,
            std::span<const Lanes> operands) {
  Lanes result = Lanes::unset(common_size(operands));
  Row row{result.size(), {}, result.begin()};
  std::array<std::array<Word, kMaxLanes>, 3> spread;
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool uniform = operands[i].size() < row.size;
    if (uniform) std::fill_n(spread[i].data(), row.size, operands[i][0]);
    row.operands[i] = uniform ? spread[i].data() : operands[i].begin();
  }
  const Type from = program[node.operands[0]].type;
  if (node.op == Op::Widen) {
    widen(from.dtype, row);
  } else if (node.op == Op::Narrow) {
    narrow(node.type.dtype, row);
  } else if (from.kind == Type::Float) {
    on_floats(node.op, row);
  } else {
    on_integers(node.op, row);
  }
  return result;
}

Word identity_of(const language::Node& reduction) {
  if (reduction.op != Op::MaxOf) return 0;
  return reduction.type.kind == Type::Int ? kLeastInt : as_word(-INFINITY);
}

Word reduce(const language::Node& reduction, std::span<const Word> terms) {
  if (reduction.type.kind == Type::Int) return reduce_integers(reduction.op, terms);
  if (reduction.op == Op::Sum) {
    std::vector<float> floats(terms.size());
    std::ranges::transform(terms, floats.begin(), as_float);
    return as_word(tree_sum(floats));
  }
  float result = as_float(identity_of(reduction));
  for (const Word term : terms) result = maximum(result, as_float(term));
  return as_word(result);
}

void fold_lanes(std::span<float> totals, const Lanes& included, const Lanes& a, const Lanes& c) {
  add_products(totals, included, a, c);
}

float tree_sum(std::span<const float> terms) {
  const size_t whole = terms.size() / kGroup;
  std::vector<float> sums(std::bit_ceil<size_t>(ceil_div(std::ssize(terms), kGroup)));
  sum_groups(terms.data(), whole, sums.data());
  if (terms.size() % kGroup != 0) {
    std::array<float, kGroup> last{};
    std::ranges::copy(terms.subspan(whole * kGroup), last.begin());
    sum_groups(last.data(), 1, &sums[whole]);
  }
  for (size_t half = sums.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0] + 0.0F;
}

}  // namespace isobit::reference
