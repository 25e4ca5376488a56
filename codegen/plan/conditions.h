// The conditions under which a store evaluates each of its nodes.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "codegen/plan/graph.h"

namespace isobit::codegen::plan {

// Conditions that all hold wherever a node is evaluated.
using Guards = std::set<NodeId>;

// Whether the node holds just where both its first operands do.
bool is_conjunction(const Program& program, NodeId id);

std::map<NodeId, Guards, std::greater<>> find_guards(Program& program, const Store& store);

}  // namespace isobit::codegen::plan
