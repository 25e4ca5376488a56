// Reads and writes rows of tensor elements. Every index is tested, so nothing here can fault.
#pragma once

#include <limits>
#include <span>

#include "isobit/tensor.h"
#include "reference/lanes.h"

namespace isobit::reference {

// The offset of a lane that has an index out of range. It reads zero and writes nothing.
inline constexpr Word kNowhere = std::numeric_limits<Word>::min();

// Each lane's distance from the tensor's data, in bytes.
Lanes locate(const TensorView& tensor, std::span<const Lanes> indices);

Lanes load(const TensorView& tensor, const Lanes& offsets);

// Writes the lanes whose condition holds, in ascending order.
void store(const TensorView& tensor, const Lanes& offsets, const Lanes& conditions,
           const Lanes& values);

}  // namespace isobit::reference
