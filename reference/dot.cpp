#include "reference/dot.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <vector>

#include "reference/dot_steps.h"
#include "reference/matrix_unit.h"
#include "reference/operations.h"
#include "reference/vectorize.h"
#include "support/float16.h"
#include "support/float8.h"

namespace isobit::reference {
namespace {

// A block of zeros leaves a sum as it is, so the last tile may run past the end.
template <typename Step>
[[gnu::always_inline]] inline void add_tile(DType dtype, const Tile& tile, PerRow<float>& sums) {
  for (int first = 0; first < kTileLength; first += Step::kBlock) {
    if (dtype == DType::F16) {
      Step::template add<10>(tile, first, sums);
    } else {
      Step::template add<7>(tile, first, sums);
    }
  }
}

// `results` holds the values to go on from.
ISOBIT_VECTORIZED void run_steps(MatrixUnit unit, DType dtype, const void* shared,
                                 std::span<const void* const> rows, int64_t count, float* results) {
  PerRow<float> sums{};
  for (size_t row = 0; row < rows.size(); ++row) {
    sums[row] = unit == MatrixUnit::Cdna2 ? Cdna2Step::flush(results[row]) : results[row];
  }
  for (int64_t first = 0; first < count; first += kTileLength) {
    Tile tile;
    tile.fill(shared, rows, first, count - first);
    if (dtype == DType::E4M3) {
      static_assert(kHopperE4M3Rule.block == kTileLength);
      NvidiaStep<kHopperE4M3Rule>::add<3>(tile, 0, sums);
    } else if (unit == MatrixUnit::Cdna2) {
      add_tile<Cdna2Step>(dtype, tile, sums);
    } else if (unit == MatrixUnit::Cdna3) {
      add_tile<Cdna3Step>(dtype, tile, sums);
    } else if (unit == MatrixUnit::Ampere) {
      add_tile<NvidiaStep<kAmpereRule>>(dtype, tile, sums);
    } else {
      add_tile<NvidiaStep<kHopperRule>>(dtype, tile, sums);
    }
  }
  std::copy_n(sums.begin(), rows.size(), results);
}

// Tiles hold 16 bits for each element: the code itself, or else its value as an f16.
ISOBIT_VECTORIZED void spread(const void* row, std::optional<Float8Format> widen_from,
                              std::span<uint16_t> halves) {
  const auto* codes = static_cast<const uint8_t*>(row);
  if (!widen_from) {
    for (size_t k = 0; k < halves.size(); ++k) halves[k] = codes[k];
    return;
  }
  const Float8Format format = *widen_from;
  for (size_t k = 0; k < halves.size(); ++k) halves[k] = float8_to_f16(codes[k], format);
}

void run_float8_steps(MatrixUnit unit, DType dtype, const void* shared,
                      std::span<const void* const> rows, int64_t count, float* results) {
  const bool widens = !has_float8_rule(unit, dtype);
  std::vector<uint16_t> halves((rows.size() + 1) * count);
  std::array<const void*, kDotWidth + 1> copies{};
  for (size_t i = 0; i <= rows.size(); ++i) {
    const auto copy = std::span(halves).subspan(i * count, count);
    spread(i == 0 ? shared : rows[i - 1], widens ? std::optional(format_of(dtype)) : std::nullopt,
           copy);
    copies[i] = copy.data();
  }
  run_steps(unit, widens ? DType::F16 : dtype, copies[0], std::span(copies).subspan(1, rows.size()),
            count, results);
}

template <typename T, typename Widen>
[[gnu::always_inline]] inline void multiply_as(const void* a, const void* b, Widen widen,
                                               std::span<float> products) {
  for (size_t k = 0; k < products.size(); ++k) {
    products[k] = widen(static_cast<const T*>(a)[k]) * widen(static_cast<const T*>(b)[k]);
  }
}

ISOBIT_VECTORIZED void multiply(DType dtype, const void* a, const void* b,
                                std::span<float> products) {
  if (dtype == DType::F16) return multiply_as<uint16_t>(a, b, f16_to_float, products);
  if (dtype == DType::BF16) return multiply_as<uint16_t>(a, b, bf16_to_float, products);
  if (is_float8(dtype)) {
    const auto widen = [format = format_of(dtype)](uint8_t code) {
      return float8_to_float(code, format);
    };
    return multiply_as<uint8_t>(a, b, widen, products);
  }
  multiply_as<float>(a, b, std::identity(), products);
}

}  // namespace

void dot_rows(MatrixUnit unit, DType dtype, const void* shared, std::span<const void* const> rows,
              int64_t count, float* results, const float* starts) {
  const auto start_of = [&](size_t row) { return starts != nullptr ? starts[row] : 0.0F; };
  for (size_t row = 0; row < rows.size(); ++row) results[row] = start_of(row);
  if (unit == MatrixUnit::Portable || dtype == DType::F32) {
    std::vector<float> products(count);
    for (size_t row = 0; row < rows.size(); ++row) {
      multiply(dtype, shared, rows[row], products);
      results[row] += tree_sum(products);
    }
    return;
  }
  if (is_float8(dtype)) {
    run_float8_steps(unit, dtype, shared, rows, count, results);
  } else {
    run_steps(unit, dtype, shared, rows, count, results);
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    // Codes hold no infinity, so their NaN is final.
    if (std::isnan(results[row]) && !is_float8(dtype)) {
      results[row] = step(unit, dtype, static_cast<const uint16_t*>(shared),
                          static_cast<const uint16_t*>(rows[row]), count, start_of(row));
    }
    // Without this, a block of padding could turn an AMD unit's -0 into +0.
    results[row] += 0.0F;
  }
}

}  // namespace isobit::reference
