// Many whole dots at once, with the bits of matrix_unit.h's plain models at vector speed.
#pragma once

#include <cstdint>
#include <span>

#include "isobit/dtype.h"
#include "support/target.h"

namespace isobit::reference {

// The rows that dot_rows() works on together.
inline constexpr int kDotWidth = 16;

// results[i] = the unit's dot of `shared` and rows[i], each `count` adjacent elements long. There
// are at most kDotWidth rows. Dots of f32 are portable on every unit. Each goes on from its own
// of `starts`, or from 0 if that is null.
void dot_rows(MatrixUnit unit, DType dtype, const void* shared, std::span<const void* const> rows,
              int64_t count, float* results, const float* starts = nullptr);

}  // namespace isobit::reference
