// Folds of dots over the blocks of one axis, which a matrix unit runs as one product.
//
// Such a Fold, of b, has no condition and one Dot, of k, whose extent B is a multiple of
// kBlockUnit. Each operand has the index B * b + k on an axis of one static size, which the blocks
// just cover, and uses b nowhere else. The rest of the Fold's terms is any scalar expression.
#pragma once

#include <optional>

#include "codegen/plan/graph.h"

namespace isobit::codegen::plan {

// The Fold's Dot, if the two step through its operands block by block. Those may still be lets, and
// be under a `where`.
std::optional<NodeId> block_dot(const Program& program, NodeId fold);

// The operand of a Dot without its `where`.
NodeId unmasked(const Program& program, NodeId operand);

// Whether the node is a Fold that can be a product of a Dot stage as it stands.
bool is_block_product(const Program& program, NodeId id);

}  // namespace isobit::codegen::plan
