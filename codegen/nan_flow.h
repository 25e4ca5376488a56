// Finds where `bits` needn't give NaN its one pattern, which costs two instructions an element.
#pragma once

#include <span>
#include <unordered_set>

#include "language/ir.h"

namespace isobit::codegen {

// The Bits nodes whose result, if the operand is NaN, only ever meets arithmetic that gives NaN
// anyway. That is how `exp` builds its power of two.
std::unordered_set<language::NodeId> bits_that_hide_nans(const language::Program& program,
                                                         std::span<const language::NodeId> roots);

}  // namespace isobit::codegen
