// Plain models of how each matrix unit rounds. docs/numerics.md gives the rules in words.
#pragma once

#include <cstdint>

#include "isobit/dtype.h"
#include "support/target.h"

namespace isobit::reference {

// How many products the unit adds in one step. The portable unit has no steps.
int block_length(MatrixUnit unit);

// The accumulator `c` after the products a[k] * b[k] for k < count, taken in ascending blocks of
// block_length(), the last one filled with zeros. `dtype` is F16 or BF16. One matrix instruction is
// one call, and so is a whole `dot`, from c = 0.
float step(MatrixUnit unit, DType dtype, const uint16_t* a, const uint16_t* b, int64_t count,
           float c);

}  // namespace isobit::reference
