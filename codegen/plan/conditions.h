// The conditions under which a store evaluates each of its nodes.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "codegen/plan/graph.h"

namespace isobit::codegen::plan {

// Conditions that all hold wherever a node is evaluated.
using Guards = std::set<NodeId>;

std::map<NodeId, Guards, std::greater<>> find_guards(Program& program, const Store& store);

}  // namespace isobit::codegen::plan
