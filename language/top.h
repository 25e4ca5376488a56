// Selection, written in terms of the core IR's reductions.
#pragma once

#include "language/ir.h"

namespace isobit::language {

// Among the values of `candidate` at which `condition` holds, the one that exactly `rank` others
// beat, or -1. A higher score beats a lower one, any score beats NaN, and ties go to the lower
// candidate. `score` is an Int or a Float.
NodeId select_top(Program& program, VarId candidate, NodeId condition, NodeId score, NodeId rank,
                  Span span);

}  // namespace isobit::language
