// The plain models against recorded and worked results, and the fast dot against the plain models.
#include "reference/matrix_unit.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <random>

#include "reference/dot.h"
#include "reference/operations.h"
#include "support/float16.h"

namespace isobit::reference {
namespace {

using Halves = std::vector<uint16_t>;

bool same(float a, float b) {
  return same_value(std::bit_cast<uint32_t>(a), std::bit_cast<uint32_t>(b), DType::F32);
}

Halves parse_halves(const std::string& hex) {
  Halves halves;
  for (size_t i = 0; i < hex.size(); i += 4) halves.push_back(std::stoi(hex.substr(i, 4), {}, 16));
  return halves;
}

struct Tally {
  int cases = 0;
  int wrong = 0;
};

Tally replay(MatrixUnit unit, DType dtype) {
  std::ifstream file(fmt::format("tests/reference/data/h100_{}.txt", name_of(dtype)));
  Tally tally;
  std::string kind, a, b;
  uint32_t before = 0, after = 0;
  while (file >> kind >> a >> b >> std::hex >> before >> after) {
    const float result = step(unit, dtype, parse_halves(a).data(), parse_halves(b).data(), 32,
                              std::bit_cast<float>(before));
    ++tally.cases;
    tally.wrong += same(result, std::bit_cast<float>(after)) ? 0 : 1;
  }
  return tally;
}

TEST(MatrixUnit, HopperMatchesAnH100) {
  for (const auto& [dtype, cases] : {std::pair(DType::BF16, 565), std::pair(DType::F16, 512)}) {
    const Tally tally = replay(MatrixUnit::Hopper, dtype);
    EXPECT_EQ(tally.cases, cases);
    EXPECT_EQ(tally.wrong, 0) << name_of(dtype);
  }
}

TEST(MatrixUnit, TheRecordedCasesTellTheUnitsApart) {
  for (const MatrixUnit unit : {MatrixUnit::Ampere, MatrixUnit::Cdna2, MatrixUnit::Cdna3}) {
    EXPECT_GT(replay(unit, DType::BF16).wrong, 20) << name_of(unit);
  }
}

// The accumulator after adding the terms, each as a bf16 product with `factor`.
float add(MatrixUnit unit, float c, const std::vector<float>& terms, float factor = 1) {
  Halves a;
  for (const float term : terms) a.push_back(float_to_bf16(term));
  const Halves b(a.size(), float_to_bf16(factor));
  return step(unit, DType::BF16, a.data(), b.data(), std::ssize(a), c);
}

TEST(MatrixUnit, AmpereKeepsOneBitFewerInShorterBlocks) {
  const std::vector<float> small(4, 0x1p-25F);
  EXPECT_EQ(add(MatrixUnit::Hopper, 1, small), 1 + 0x1p-23F);
  EXPECT_EQ(add(MatrixUnit::Ampere, 1, small), 1);
  const std::vector<float> split{0x1p-24F, 0, 0, 0, 0, 0, 0, 0, 0x1p-24F};
  EXPECT_EQ(add(MatrixUnit::Blackwell, 1, split), 1 + 0x1p-23F);
  EXPECT_EQ(add(MatrixUnit::Ampere, 1, split), 1);
}

TEST(MatrixUnit, Cdna2AddsPairsAndFlushes) {
  constexpr MatrixUnit kUnit = MatrixUnit::Cdna2;
  EXPECT_EQ(add(kUnit, 0, {1, 0, 0x1p-24F, 0x1p-24F}), 1 + 0x1p-23F);
  EXPECT_EQ(add(kUnit, 0, {1, 0x1p-24F, 0x1p-24F, 0}), 1);
  EXPECT_EQ(add(kUnit, 0, {0x1p-130F}, 0x1p100F), 0);
  EXPECT_EQ(add(kUnit, 0, {0x1p-126F, 0x1p-126F}, 0.5), 0);
  EXPECT_EQ(add(kUnit, 0x1p-127F, {0x1p-126F}), 0x1p-126F);
}

TEST(MatrixUnit, Cdna3RoundsTheAccumulatorDownAndTheResultToNearest) {
  constexpr MatrixUnit kUnit = MatrixUnit::Cdna3;
  EXPECT_EQ(add(kUnit, -0x1p-40F, {1}), 1 - 0x1p-24F);
  EXPECT_EQ(add(kUnit, 0, {1, -0x1p-40F}), 1);
  EXPECT_EQ(add(kUnit, 1, {0x1p-24F, 0x1p-31F}), 1 + 0x1p-23F);
  EXPECT_EQ(add(kUnit, 1, {0x1p-24F, 0x1p-32F}), 1);
  // The products' total keeps 31 bits, so the first is a tie. A carry then costs it none of them.
  EXPECT_EQ(add(kUnit, 1, {-0x3p-25F, 0x1p-32F}), 0x1.fffffcp-1F);
  EXPECT_EQ(add(kUnit, 2 - 0x1p-23F, {0x1p-22F, 0x1p-31F}), 2 + 0x1p-22F);
  EXPECT_EQ(add(kUnit, 0, {0x1p-130F}, 0.5), 0x1p-131F);
  EXPECT_TRUE(std::isnan(add(kUnit, 0, {0x1p64F, -0x1p64F}, 0x1p64F)));
  EXPECT_EQ(add(MatrixUnit::Hopper, 0, {0x1p64F, -0x1p64F}, 0x1p64F), 0);
}

// Each kind stresses one part of a rule: alignment, underflow, overflow, cancellation, specials.
constexpr int kKinds = 8;

uint16_t draw(std::mt19937& random, DType dtype, int kind) {
  const double unit = std::uniform_real_distribution(-2.0, 2.0)(random);
  const int spread = static_cast<int>(random() % 16);
  const bool half = dtype == DType::F16;
  const auto scaled = [&](int power) { return double_to_bits(std::ldexp(unit, power), dtype); };
  const double specials[] = {INFINITY, -INFINITY, NAN, 0.0, -0.0};
  // clang-format off
  switch (kind) {
    case 0: return scaled(0);
    case 1: return scaled(spread - 8);
    case 2: return scaled((half ? -24 : -76) + spread);
    case 3: return scaled((half ? 0 : 50) + spread - 1);
    case 4: return double_to_bits(std::round(unit), dtype);
    case 5: return double_to_bits(random() % 50 == 0 ? specials[random() % 5] : unit, dtype);
    case 6: return double_to_bits(2, dtype) - 1;
    default: return random();
  }
  // clang-format on
}

TEST(FastDot, MatchesThePlainModels) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const auto unit = static_cast<MatrixUnit>(1 + trial % 5);
    const DType dtype = random() % 2 == 0 ? DType::F16 : DType::BF16;
    const int kind = static_cast<int>(random() % kKinds);
    std::vector<Halves> data(2 + random() % kDotWidth, Halves(random() % 100));
    std::vector<const void*> rows;
    for (Halves& row : data) {
      for (uint16_t& element : row) element = draw(random, dtype, kind);
      rows.push_back(row.data());
    }
    const int64_t count = std::ssize(data[0]);
    float results[kDotWidth];
    dot_rows(unit, dtype, rows[0], std::span(rows).subspan(1), count, results);
    for (size_t row = 1; row < rows.size(); ++row) {
      const float plain = step(unit, dtype, data[row].data(), data[0].data(), count, 0) + 0.0F;
      ASSERT_PRED2(same, results[row - 1], plain) << "trial " << trial << ", kind " << kind;
    }
  }
}

using Codes = std::vector<uint8_t>;

// The accumulator after adding the products of the pairs.
float add_codes(MatrixUnit unit, DType dtype, float c,
                const std::vector<std::pair<float, float>>& pairs) {
  Codes a, b;
  for (const auto& [left, right] : pairs) {
    a.push_back(double_to_bits(left, dtype));
    b.push_back(double_to_bits(right, dtype));
  }
  return step(unit, dtype, a.data(), b.data(), std::ssize(a), c);
}

TEST(MatrixUnit, HopperKeepsThirteenBitsOfE4M3) {
  const auto hopper = [](float c, const std::vector<std::pair<float, float>>& pairs) {
    return add_codes(MatrixUnit::Hopper, DType::E4M3, c, pairs);
  };
  EXPECT_EQ(hopper(0x1p13F, {{1, 1}}), 0x1p13F + 1);
  EXPECT_EQ(hopper(0x1p13F, {{0.5, 1}, {0.5, 1}}), 0x1p13F);
  // The terms keep this 1, but their sum has a higher exponent.
  EXPECT_EQ(hopper(0x1p13F, {{64, 128}, {1, 1}}), 0x1p14F);
  // A subnormal has the exponent -6, so the first product's is 2, not -1.
  EXPECT_EQ(hopper(0, {{0x1p-9F, 256}, {0x1p-6F, 0x1p-6F}}), 0.5);
  std::vector<std::pair<float, float>> blocks(34);
  blocks[0] = {0.5, 1};
  blocks[31] = {0.5, 1};
  blocks[32] = {64, 128};
  EXPECT_EQ(hopper(0, blocks), 0x1p13F + 1);
  EXPECT_TRUE(std::isnan(hopper(0, {{NAN, 0}})));
  // Elsewhere the codes are widened to f16, and the unit's own rule keeps 25 bits.
  EXPECT_EQ(add_codes(MatrixUnit::Blackwell, DType::E4M3, 0x1p13F, {{0.5, 1}}), 0x1p13F + 0.5);
  EXPECT_EQ(add_codes(MatrixUnit::Hopper, DType::E4M3Fnuz, 0x1p13F, {{0.5, 1}}), 0x1p13F + 0.5);
}

TEST(FastDot, MatchesThePlainModelsOnCodes) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 4000; ++trial) {
    const auto unit = trial % 2 == 0 ? MatrixUnit::Hopper : static_cast<MatrixUnit>(1 + trial % 5);
    const DType dtype = random() % 3 == 0 ? DType::E4M3Fnuz : DType::E4M3;
    // Any codes, any but NaN, small ones, and large positive ones.
    const unsigned mask = std::array{0xffU, 0xfeU, 0x8fU, 0x7eU}[random() % 4];
    std::vector<Codes> data(2 + random() % kDotWidth, Codes(random() % 140));
    std::vector<const void*> rows;
    for (Codes& row : data) {
      for (uint8_t& code : row) code = random() & mask;
      rows.push_back(row.data());
    }
    const int64_t count = std::ssize(data[0]);
    float results[kDotWidth];
    dot_rows(unit, dtype, rows[0], std::span(rows).subspan(1), count, results);
    for (size_t row = 1; row < rows.size(); ++row) {
      const float plain = step(unit, dtype, data[row].data(), data[0].data(), count, 0) + 0.0F;
      ASSERT_PRED2(same, results[row - 1], plain) << "trial " << trial;
    }
  }
}

TEST(Float8, EveryValueSurvivesEveryTieGoesToEvenAndTheRestSaturates) {
  struct Format {
    DType dtype;
    uint64_t last;
    double least, greatest;
  };
  for (const auto& [dtype, last, least, greatest] :
       {Format{DType::E4M3, 0x7e, 0x1p-9, 448}, Format{DType::E4M3Fnuz, 0x7f, 0x1p-10, 240}}) {
    EXPECT_EQ(bits_to_double(1, dtype), least);
    EXPECT_EQ(bits_to_double(last, dtype), greatest);
    for (uint64_t bits = 0; bits < last; ++bits) {
      const double next = bits_to_double(bits + 1, dtype);
      const double tie = (bits_to_double(bits, dtype) + next) / 2;
      ASSERT_EQ(double_to_bits(-next, dtype), (bits + 1) | 0x80);
      ASSERT_EQ(double_to_bits(tie, dtype), bits + bits % 2);
      ASSERT_EQ(double_to_bits(std::nextafter(tie, 0), dtype), bits);
      ASSERT_EQ(double_to_bits(std::nextafter(tie, INFINITY), dtype), bits + 1);
    }
    EXPECT_EQ(double_to_bits(500, dtype), last);
    EXPECT_EQ(double_to_bits(-INFINITY, dtype), last | 0x80);
    EXPECT_EQ(double_to_bits(-1e-30, dtype), dtype == DType::E4M3 ? 0x80 : 0);
    EXPECT_TRUE(std::isnan(bits_to_double(double_to_bits(NAN, dtype), dtype)));
  }
}

TEST(TreeSum, AddsNeighboursThenHalves) {
  const auto with_small_at = [](int first, int second) {
    std::vector<float> terms(30);
    terms[0] = 1;
    terms[first] = terms[second] = 0x1p-24F;
    return tree_sum(terms);
  };
  // The two small terms survive only if they meet each other before they meet the 1.
  EXPECT_EQ(with_small_at(2, 3), 1 + 0x1p-23F);
  EXPECT_EQ(with_small_at(4, 7), 1 + 0x1p-23F);
  EXPECT_EQ(with_small_at(3, 4), 1);
  EXPECT_EQ(with_small_at(8, 24), 1 + 0x1p-23F);
  EXPECT_EQ(with_small_at(16, 24), 1);
  EXPECT_FALSE(std::signbit(tree_sum(std::vector<float>(8, -0.0F))));
}

TEST(TreeSum, AppendedZerosChangeNothing) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<float> terms(random() % 300);
    for (float& term : terms) term = std::normal_distribution<float>()(random);
    const float sum = tree_sum(terms);
    terms.resize(terms.size() + random() % 1000);
    ASSERT_PRED2(same, tree_sum(terms), sum);
  }
}

TEST(Float16, EveryValueSurvivesAndEveryTieGoesToEven) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    const uint64_t infinity = double_to_bits(INFINITY, dtype);
    for (uint64_t bits = 0; bits < infinity; ++bits) {
      const double value = bits_to_double(bits, dtype);
      const double gap = bits + 1 < infinity ? bits_to_double(bits + 1, dtype) - value
                                             : value - bits_to_double(bits - 1, dtype);
      const double tie = value + gap / 2;
      ASSERT_EQ(double_to_bits(-value, dtype), bits | 0x8000);
      ASSERT_EQ(double_to_bits(tie, dtype), bits + bits % 2);
      ASSERT_EQ(double_to_bits(std::nextafter(tie, 0), dtype), bits);
      ASSERT_EQ(double_to_bits(std::nextafter(tie, INFINITY), dtype), bits + 1);
    }
    EXPECT_TRUE(std::isnan(bits_to_double(double_to_bits(NAN, dtype), dtype)));
  }
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0xfbff), -65504);
  EXPECT_EQ(bf16_to_float(0x3fc0), 1.5);
}

}  // namespace
}  // namespace isobit::reference
