// What the planner asks of Loops. Nothing that varies with a loop's turn can be stored, so its Dots
// can't have stages of their own.
#pragma once

#include "codegen/plan/graph.h"

namespace isobit::codegen::plan {

// Whether it is a Dot that is inside a Loop, or goes on from a value. No Dot stage takes one.
bool is_chained_dot(const Program& program, NodeId id);
bool reaches_chained_dot(const Program& program, NodeId root);
bool has_chained_dot(const Program& program, const Store& store);

}  // namespace isobit::codegen::plan
