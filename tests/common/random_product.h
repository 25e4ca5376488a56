// Writes valid kernels with dots at random: any grouping, layout of weights, fold, epilogue and
// following stage.
#pragma once

#include "tests/common/random_kernel.h"

namespace isobit::testing {

// Its index tensors choose among this many matrices and rows.
inline constexpr int kRandomGroups = 3;

// The same seed gives the same kernel on every machine.
RandomKernel random_product(uint64_t seed);

}  // namespace isobit::testing
