// Whether strided views share memory. Nothing here allocates.
#pragma once

#include <cstdint>
#include <optional>

#include "isobit/tensor.h"

namespace isobit::runtime {

// The bytes from a view's lowest to past its highest, as offsets from its data.
struct Footprint {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t bytes() const { return end - begin; }
};

// Nothing if the view spans more than any address space holds.
std::optional<Footprint> footprint_of(const TensorView& view);

// The next two need views that have a footprint.

// Whether a byte lies in an element of each. It is exact, so that interleaved views such as two
// column slices of one buffer pass; only for strides contrived to make that slow does it guess yes.
bool overlaps(const TensorView& a, const TensorView& b);

// False if each axis steps over all the axes with smaller strides, as in any slice or permutation
// of a compact tensor.
bool may_overlap_itself(const TensorView& view);

}  // namespace isobit::runtime
