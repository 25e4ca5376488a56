// Chooses values for the tensors that decide how long a kernel's loops run. Random ones would time
// and check next to nothing.
#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "language/ir.h"

namespace isobit::tuner {

// Values that go evenly from the first element of a tensor to its last.
struct Series {
  int64_t first = 0;
  int64_t last = 0;

  friend bool operator==(Series, Series) = default;
};

// Of the integer tensors of one axis that a loop's bounds read. One that is compared with an index
// holds offsets, which share that index's range evenly. Any other holds lengths, which are all as
// long as a `min` in those bounds allows.
std::map<language::TensorId, Series> series_of_bounds(const language::Program& program,
                                                      std::span<const language::NodeId> nodes,
                                                      std::span<const int64_t> dyn);

}  // namespace isobit::tuner
