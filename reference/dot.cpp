#include "reference/dot.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "reference/dot_steps.h"
#include "reference/matrix_unit.h"
#include "reference/operations.h"
#include "reference/vectorize.h"
#include "support/float16.h"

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

ISOBIT_VECTORIZED void run_steps(MatrixUnit unit, DType dtype, const void* shared,
                                 std::span<const void* const> rows, int64_t count, float* results) {
  PerRow<float> sums{};
  for (int64_t first = 0; first < count; first += kTileLength) {
    Tile tile;
    tile.fill(shared, rows, first, count - first);
    if (unit == MatrixUnit::Cdna2) {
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
  multiply_as<float>(a, b, std::identity(), products);
}

}  // namespace

void dot_rows(MatrixUnit unit, DType dtype, const void* shared, std::span<const void* const> rows,
              int64_t count, float* results) {
  if (unit == MatrixUnit::Portable || dtype == DType::F32) {
    std::vector<float> products(count);
    for (size_t row = 0; row < rows.size(); ++row) {
      multiply(dtype, shared, rows[row], products);
      results[row] = tree_sum(products);
    }
    return;
  }
  run_steps(unit, dtype, shared, rows, count, results);
  for (size_t row = 0; row < rows.size(); ++row) {
    if (std::isnan(results[row])) {
      results[row] = step(unit, dtype, static_cast<const uint16_t*>(shared),
                          static_cast<const uint16_t*>(rows[row]), count, 0);
    }
    // Without this, a block of padding could turn an AMD unit's -0 into +0.
    results[row] += 0.0F;
  }
}

}  // namespace isobit::reference
