// Folding of Int and Bool expressions. Floats are left alone: their identities change bits.
#pragma once

#include <cstdint>
#include <optional>

#include "language/ir.h"

namespace isobit::language {

// An arithmetic, logical or comparing operation on Ints or Bools. A unary one ignores `b`.
int64_t apply_integer(Op op, int64_t a, int64_t b);

// A simpler node with the value of `node`, if there is one.
std::optional<NodeId> fold(Program& program, const Node& node);

}  // namespace isobit::language
