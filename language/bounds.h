// Follows every store into all that it evaluates, carrying the conditions that lead there.
#pragma once

#include "isobit/signature.h"
#include "language/ir.h"

namespace isobit::language {

// Refuses the program unless each unchecked index is in range and no store races with a read.
// Then gives the lets' parameters their extents.
void prove_bounds(Program& program, const Signature& signature);

// Finds the lets' extents again, after a pass has respelt the indices of a proved program. How
// tight they come out depends on which indices are one node.
void refit_let_extents(Program& program);

}  // namespace isobit::language
