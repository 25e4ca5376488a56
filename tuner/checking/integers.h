// Finds the values that make sense for an integer tensor, such as a length, a mask or a count.
#pragma once

#include <map>
#include <span>

#include "language/ir.h"

namespace isobit::tuner {

// For each tensor whose integers the nodes compare or turn into floats, and never take apart, a
// limit below which they are of use. `nodes` is ascending, and holds all that they reach.
std::map<language::TensorId, int64_t> ranges_of_integers(const language::Program& program,
                                                         std::span<const language::NodeId> nodes,
                                                         std::span<const int64_t> dyn);

}  // namespace isobit::tuner
