// The one place that decides what a matrix unit can run. The planner cuts a store until this
// accepts its products, and the routes get what it then makes of them.
#pragma once

#include <span>
#include <string>
#include <variant>

#include "codegen/contraction.h"
#include "codegen/plan/graph.h"
#include "support/target.h"

namespace isobit::codegen::plan {

// Why products aren't a Contraction as they stand.
struct Obstacle {
  enum Kind {
    Unreadable,  // `node` is an operand that must be stored first.
    Unrelated,   // Two products can't share a pass over their operands.
    NoMatrix,    // No variable can be the column. Only a Sum can compute them together.
  } kind = NoMatrix;
  NodeId node = 0;
  std::string cause;
  std::string remedy;
};

// Whether the Dot is a Sum of products under this unit.
bool is_portable(const Program& program, NodeId dot, MatrixUnit unit);

// The store's Dots, with the Fold in the place of each that is_block_product(). Outer ones and
// later ones come first.
std::vector<NodeId> products_of(const Program& program, const Store& store);

// Of one or two of the store's products. It leaves the sinks out. It adds nodes to compare with.
std::variant<Contraction, Obstacle> recognise(Program& program, const Store& store,
                                              std::span<const NodeId> products);

}  // namespace isobit::codegen::plan
