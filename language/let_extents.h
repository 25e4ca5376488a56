// Finds, for each parameter of a let, an extent that holds all its uses. The planner needs one to
// store the let's values.
#pragma once

#include <optional>
#include <span>

#include "language/ir.h"
#include "language/prover.h"
#include "language/traits.h"

namespace isobit::language {

// An index, and a Bool that holds wherever it is evaluated.
struct IndexUse {
  NodeId index = 0;
  NodeId facts = 0;
};

// A tight extent that every index is proved to lie within, if one is found. With
// `tries_harder` it also tries the ranges of an index's own variables, which hold i ^ 8.
std::optional<NodeId> common_extent(Program& program, TraitTable& traits, Prover& prover,
                                    std::span<const IndexUse> uses, bool tries_harder);

}  // namespace isobit::language
