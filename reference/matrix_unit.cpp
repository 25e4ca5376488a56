// Doubles hold every product, and every sum below, exactly.
#include "reference/matrix_unit.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <optional>
#include <span>

#include "reference/binary.h"
#include "support/error.h"
#include "support/float16.h"
#include "support/float8.h"

namespace isobit::reference {
namespace {

constexpr int kLongestBlock = 32;
constexpr int kLeastF32Exponent = -126;

struct Term {
  double value = 0;
  int exponent = 0;  // Of a product, the sum of its factors': it isn't renormalised.
};

// Subnormals keep their format's least exponent.
Term term_of(double value, int least_exponent) {
  return {value, std::isfinite(value) ? std::max(exponent_of(value), least_exponent) : 0};
}

int least_exponent_of(MatrixUnit unit, DType dtype) {
  if (has_float8_rule(unit, dtype)) return kE4M3.least_exponent();
  return dtype == DType::BF16 ? kLeastF32Exponent : -14;
}

Term product_of(MatrixUnit unit, DType dtype, uint16_t a, uint16_t b) {
  const auto factor = [&](uint16_t bits) {
    Term term = term_of(bits_to_double(bits, dtype), least_exponent_of(unit, dtype));
    const bool flushed =
        unit == MatrixUnit::Cdna2 && std::abs(term.value) < power_of_two(term.exponent);
    if (flushed) term.value *= 0;
    return term;
  };
  const Term left = factor(a);
  const Term right = factor(b);
  return {left.value * right.value, left.exponent + right.exponent};
}

// With a NaN or an infinity among the terms, IEEE addition in any order gives the result.
std::optional<float> special_result(std::span<const Term> terms, float c) {
  double sum = c;
  for (const Term& term : terms) sum += term.value;
  return std::isfinite(sum) ? std::nullopt : std::optional(static_cast<float>(sum));
}

int largest_exponent(std::span<const Term> terms, int least) {
  for (const Term& term : terms) {
    if (term.value != 0) least = std::max(least, term.exponent);
  }
  return least;
}

double truncated_sum(std::span<const Term> terms, int quantum) {
  double sum = 0;
  for (const Term& term : terms) sum += truncate(term.value, quantum);
  return sum;
}

float nvidia_block(const NvidiaRule& rule, std::span<const Term> products, float c) {
  if (const auto special = special_result(products, c)) return *special;
  const Term carried = term_of(c, kLeastF32Exponent);
  const int exponent =
      largest_exponent(products, largest_exponent({&carried, 1}, rule.least_exponent));
  const int quantum = exponent - rule.fraction_bits;
  const double sum = truncate(c, quantum) + truncated_sum(products, quantum);
  // From 2^128 up the cast overflows to infinity. Adding zero makes -0 into +0.
  const int last_bit = term_of(sum, kLeastF32Exponent).exponent - rule.result_bits;
  return static_cast<float>(truncate(sum, last_bit)) + 0.0F;
}

float cdna2_block(std::span<const Term> products, float c) {
  const auto flush = [](float value) { return std::abs(value) < FLT_MIN ? value * 0 : value; };
  const auto product = [&](int k) { return flush(static_cast<float>(products[k].value)); };
  const float low = flush(product(0) + product(1));
  const float high = flush(product(2) + product(3));
  return flush(flush(c) + flush(low + high));
}

float cdna3_block(std::span<Term> products, float c) {
  for (Term& product : products) {
    if (std::abs(product.value) >= 0x1p128) product.value *= INFINITY;
  }
  if (const auto special = special_result(products, c)) return *special;
  const int product_exponent = largest_exponent(products, kBelowAllExponents);
  const double product_sum = truncated_sum(products, product_exponent - 24);
  const int exponent = std::max(product_exponent, term_of(c, kLeastF32Exponent).exponent);
  return static_cast<float>(round_down(product_sum, exponent - 31) + round_down(c, exponent - 24));
}

float add_block(MatrixUnit unit, DType dtype, std::span<Term> products, float c) {
  if (has_float8_rule(unit, dtype)) return nvidia_block(kHopperE4M3Rule, products, c);
  if (unit == MatrixUnit::Cdna2) return cdna2_block(products, c);
  if (unit == MatrixUnit::Cdna3) return cdna3_block(products, c);
  return nvidia_block(unit == MatrixUnit::Ampere ? kAmpereRule : kHopperRule, products, c);
}

template <typename Bits>
float add_blocks(MatrixUnit unit, DType dtype, const Bits* a, const Bits* b, int64_t count,
                 float c) {
  ISOBIT_ASSERT(class_of(dtype) == DTypeClass::Float && size_of(dtype) == sizeof(Bits));
  const int length = has_float8_rule(unit, dtype) ? kHopperE4M3Rule.block : block_length(unit);
  for (int64_t first = 0; first < count && !std::isnan(c); first += length) {
    std::array<Term, kLongestBlock> products{};
    for (int k = 0; k < std::min<int64_t>(length, count - first); ++k) {
      products[k] = product_of(unit, dtype, a[first + k], b[first + k]);
    }
    c = add_block(unit, dtype, std::span(products).first(length), c);
  }
  return c;
}

}  // namespace

int block_length(MatrixUnit unit) {
  ISOBIT_ASSERT(unit != MatrixUnit::Portable);
  if (unit == MatrixUnit::Cdna2) return 4;
  if (unit == MatrixUnit::Cdna3) return 8;
  return unit == MatrixUnit::Ampere ? kAmpereRule.block : kHopperRule.block;
}

float step(MatrixUnit unit, DType dtype, const uint16_t* a, const uint16_t* b, int64_t count,
           float c) {
  return add_blocks(unit, dtype, a, b, count, c);
}

float step(MatrixUnit unit, DType dtype, const uint8_t* a, const uint8_t* b, int64_t count,
           float c) {
  return add_blocks(unit, dtype, a, b, count, c);
}

}  // namespace isobit::reference
