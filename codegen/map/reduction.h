// Emits Sum, Fold and MaxOf, in the order that the language fixes, for any number of threads.
#pragma once

#include "codegen/map/evaluator.h"

namespace isobit::codegen::map {

// All of the frame's threads must reach it together, and all get the result.
Value reduce(Evaluator& evaluator, const Frame& frame, const language::Node& node);

}  // namespace isobit::codegen::map
