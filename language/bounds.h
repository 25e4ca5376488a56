// Follows every store into all that it evaluates, carrying the conditions that lead there.
#pragma once

#include "isobit/signature.h"
#include "language/ir.h"

namespace isobit::language {

// Refuses the program unless each unchecked index is in range and no store races with a read.
// Then gives the lets' parameters their extents.
void prove_bounds(Program& program, const Signature& signature);

}  // namespace isobit::language
