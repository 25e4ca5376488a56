// Reads the Loops of the core IR.
#pragma once

#include <vector>

#include "language/ir.h"

namespace isobit::language {

// One of the values that a Loop takes from each turn to the next.
struct Carry {
  VarId variable = 0;
  NodeId node = 0;  // Its Carried.
  NodeId start = 0;
  NodeId next = 0;
};

std::vector<Carry> carries_of(const Program& program, const Node& loop);

// The variable of a reduction or a Loop, and then those of a Loop's carries. None for other nodes.
std::vector<VarId> bound_variables(const Program& program, const Node& node);

// Whether the node varies from one turn to the next of a Loop around it.
bool is_inside_loop(const Program& program, NodeId id);

}  // namespace isobit::language
