// The checker finds a let's extents from its indices as they were written, so one spelling may get
// a looser extent than another, or none. The planner looks again once they are spelt alike.
#pragma once

#include "language/ir.h"

namespace isobit::codegen::plan {

// Gives each parameter the least static extent that is seen to hold all the calls, if that is
// better than what it has. The calls must all be in the stores.
void tighten_extents(language::Program& program, int let);

}  // namespace isobit::codegen::plan
