#include "tuner/checking/inputs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <unordered_set>

#include "support/arithmetic.h"
#include "support/float16.h"
#include "support/thread_pool.h"

namespace isobit::tuner {
namespace {

constexpr int kOddFloatPeriod = 64;
constexpr int kOddIndexPeriod = 8;
constexpr size_t kHarmless = 4;  // The first odd floats: zero, two subnormals and the least normal.
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The sum of four uniform numbers, scaled to a deviation of 1. It needs no libm, whose results
// differ between machines.
double nearly_normal(uint64_t bits) {
  double sum = 0;
  for (int part = 0; part < 4; ++part) sum += static_cast<uint16_t>(bits >> (16 * part)) + 0.5;
  return (sum / 65536 - 2) * std::numbers::sqrt3;
}

// By value, as e4m3fnuz has its NaN where -0 would be.
uint64_t odd_float8(DType dtype, bool finite_only, uint64_t random) {
  const double least = bits_to_double(1, dtype);
  const std::array<double, 6> magnitudes{0, least, 7 * least, 8 * least, kInfinity, std::nan("")};
  const double magnitude =
      magnitudes[(random >> 1) % (finite_only ? kHarmless : magnitudes.size())];
  return double_to_bits(random % 2 == 0 ? magnitude : -magnitude, dtype);
}

uint64_t odd_float(DType dtype, bool finite_only, uint64_t random) {
  if (is_float8(dtype)) return odd_float8(dtype, finite_only, random);
  const uint64_t sign = uint64_t{1} << (8 * size_of(dtype) - 1);
  const uint64_t infinity = double_to_bits(kInfinity, dtype);
  const uint64_t least_normal = infinity & -infinity;
  const auto bits = [&](double value) { return double_to_bits(value, dtype); };
  const std::array<uint64_t, 10> magnitudes{0,
                                            1,
                                            least_normal - 1,
                                            least_normal,
                                            bits(20),
                                            bits(100),
                                            infinity - 1,
                                            infinity,
                                            infinity + 1,
                                            sign - 3};
  return magnitudes[(random >> 1) % (finite_only ? kHarmless : magnitudes.size())] |
         (random % 2 * sign);
}

uint64_t element(const Recipe& recipe, uint64_t index) {
  const uint64_t random = random_bits(recipe.seed, index);
  const bool is_odd =
      recipe.oddities != Oddities::None && index % kOddFloatPeriod == kOddFloatPeriod - 1;
  if (recipe.encoding != language::Encoding::Plain) {
    return encoded_element(recipe.encoding, random, is_odd ? recipe.oddities : Oddities::None);
  }
  if (recipe.dtype == DType::Bool) return random & 1;
  if (class_of(recipe.dtype) != DTypeClass::Float) return random;
  if (is_odd) {
    return odd_float(recipe.dtype, recipe.oddities != Oddities::Everywhere, random);
  }
  const double value = nearly_normal(random) * recipe.deviation;
  // A lone float is a scale or an epsilon. A negative one could make every output NaN.
  const bool is_positive = recipe.is_positive || recipe.shape.empty();
  return double_to_bits(is_positive ? std::abs(value) : value, recipe.dtype);
}

// Draws from a pool of elements, four to a hash: several times faster than making each anew.
template <typename Word>
void fill_values(const Recipe& recipe, const HostTensor& tensor) {
  const int64_t count = tensor.view().elements();
  std::vector<Word> pool(std::bit_ceil<uint64_t>(std::clamp<int64_t>(4 * count, 256, 65536)));
  for (size_t i = 0; i < pool.size(); ++i) pool[i] = static_cast<Word>(element(recipe, i));
  parallel_for(ceil_div(count, 4), 1 << 16, [&, count](int64_t first, int64_t last) {
    // Locals, because a store of bytes may alias anything else.
    Word* const values = static_cast<Word*>(tensor.view().data);
    const Word* const choices = pool.data();
    const uint64_t mask = pool.size() - 1;
    const uint64_t seed = ~recipe.seed;
    for (int64_t i = 4 * first; i < 4 * last; i += 4) {
      const uint64_t random = random_bits(seed, i);
      const std::array drawn{choices[random & mask], choices[random >> 16 & mask],
                             choices[random >> 32 & mask], choices[random >> 48 & mask]};
      if (i + 4 <= count) {
        std::memcpy(values + i, drawn.data(), sizeof drawn);
      } else {
        std::copy_n(drawn.begin(), count - i, values + i);
      }
    }
  });
}

void spoil_second_row(const HostTensor& tensor) {
  const DType dtype = tensor.view().dtype;
  constexpr int kFewestRows = 4;
  if (class_of(dtype) != DTypeClass::Float || tensor.rows() < kFewestRows) return;
  const std::span<std::byte> row = tensor.row(1);
  if (row.empty()) return;
  store_double(row.data(), dtype, kInfinity);
  store_double(&row[row.size() - size_of(dtype)], dtype, std::nan(""));
}

void fill_series(const Recipe& recipe, const HostTensor& tensor) {
  const auto [first, last] = *recipe.series;
  const int64_t count = tensor.view().elements();
  for (int64_t i = 0; i < count; ++i) {
    uint64_t value = first + (last - first) * i / std::max<int64_t>(count - 1, 1);
    if (recipe.oddities != Oddities::None) value -= random_bits(recipe.seed, i) % (value / 4 + 1);
    store_bits(&tensor.bytes()[i * size_of(recipe.dtype)], recipe.dtype, value);
  }
}

class Positions {
 public:
  explicit Positions(const Recipe& recipe) : recipe_(recipe), limit_(*recipe.positions) {
    const int bits = 8 * size_of(recipe.dtype) - (class_of(recipe.dtype) == DTypeClass::Signed);
    if (bits < 63) limit_ = std::min(limit_, int64_t{1} << bits);
  }

  void fill(const HostTensor& tensor) {
    const int64_t width = recipe_.shape.empty() ? 1 : recipe_.shape.back();
    for (int64_t i = 0; i < tensor.view().elements(); ++i) {
      if (i % width == 0 || std::ssize(taken_) >= limit_) taken_.clear();
      const int64_t mapped = i % width < limit_ ? i % width : -1;
      const bool is_odd =
          recipe_.oddities != Oddities::None && i > 0 && random() % kOddIndexPeriod == 0;
      previous_ = is_odd ? odd() : recipe_.is_partial_map ? mapped : fresh();
      store_bits(&tensor.bytes()[i * size_of(recipe_.dtype)], recipe_.dtype, previous_);
    }
  }

 private:
  uint64_t random() { return random_bits(recipe_.seed, drawn_++); }

  // Under Zipf's law each octave of positions is as likely as the next, and position p is kept
  // with a chance in proportion to 1 / (p + 1).
  int64_t any() {
    const auto limit = static_cast<uint64_t>(std::max<int64_t>(limit_, 1));
    if (recipe_.routing == Routing::Uniform) return static_cast<int64_t>(random() % limit);
    while (true) {
      const uint64_t octave = uint64_t{1} << random() % std::bit_width(limit);
      const uint64_t rank = octave + random() % octave;
      if (rank <= limit && random() % rank < octave) return static_cast<int64_t>(rank - 1);
    }
  }

  int64_t fresh() {
    constexpr int kAttempts = 64;
    int64_t position = any();
    for (int i = 0; i < kAttempts && !taken_.insert(position).second; ++i) position = any();
    return position;
  }

  int64_t odd() {
    const std::array<int64_t, 8> choices{previous_,   -1,        limit_,    -limit_,
                                         -limit_ - 1, INT32_MAX, INT32_MIN, int64_t{1} << 32};
    return choices[random() % choices.size()];
  }

  const Recipe& recipe_;
  int64_t limit_;
  uint64_t drawn_ = 0;
  int64_t previous_ = 0;
  std::unordered_set<int64_t> taken_;
};

}  // namespace

uint64_t encoded_element(language::Encoding encoding, uint64_t random, Oddities oddities) {
  using language::Encoding;
  const bool is_odd = oddities != Oddities::None;
  if (oddities == Oddities::Everywhere) return random;
  if (encoding == Encoding::Escapes) return random & 0x77777777;
  if (encoding == Encoding::E8m0) return is_odd ? random % 2 : 118 + random % 4;
  if (encoding != Encoding::Headers) return random;
  constexpr uint64_t kBase = 53;
  constexpr uint64_t kPatches = 0x3ff << 7 | 0x3ff << 18;
  if (is_odd && random % 2 == 0) return uint64_t{1} << 31 | (random & 3 << 7);
  return kBase | (is_odd || (random >> 32) % 128 == 0 ? random & kPatches : 0);
}

// SplitMix64, on a stream that the seed chooses.
uint64_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = (counter + 1) * 0x9e3779b97f4a7c15 + seed * 0xd1342543de82ef95;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

HostTensor generate(const Recipe& recipe) {
  HostTensor tensor(TensorView::compact(nullptr, recipe.dtype, recipe.shape));
  if (recipe.series) {
    fill_series(recipe, tensor);
    return tensor;
  }
  if (recipe.positions) {
    Positions(recipe).fill(tensor);
    return tensor;
  }
  constexpr std::array kFills{fill_values<uint8_t>, fill_values<uint16_t>, fill_values<uint32_t>,
                              fill_values<uint64_t>};
  kFills[std::countr_zero<unsigned>(size_of(recipe.dtype))](recipe, tensor);
  if (recipe.oddities == Oddities::InOneRow) spoil_second_row(tensor);
  return tensor;
}

}  // namespace isobit::tuner
