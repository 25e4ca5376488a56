// Emits a Loop for one thread. Threads may differ in their turns, so none shares a reduction
// inside. What is the same in all of a vector's lanes is carried and reduced just once.
#pragma once

#include "codegen/map/evaluator.h"

namespace isobit::codegen::map {

// The last value of each carry.
Values emit_loop(Evaluator& evaluator, const Frame& frame, language::NodeId loop);

Value reduce_in_loop(Evaluator& evaluator, const Frame& frame, language::NodeId reduction);

}  // namespace isobit::codegen::map
