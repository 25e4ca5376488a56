// Emits Sum, Fold and MaxOf, in the order that the language fixes, for any number of threads.
#pragma once

#include "codegen/map/evaluator.h"

namespace isobit::codegen::map {

// All of the frame's threads must reach it together, and all get the result.
Value reduce(Evaluator& evaluator, const Frame& frame, const language::Node& node);

// The shared memory that a block needs if its groups are larger than a wave.
int exchange_bytes(int threads);

}  // namespace isobit::codegen::map
