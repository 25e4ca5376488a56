// Reads a Loop stage as an Attention. It goes by the IR's form, and never by a name.
#pragma once

#include "codegen/plan.h"

namespace isobit::codegen::attention {

// Gives the stage its `attention`, or else its refusal.
void recognise(Plan& plan, int stage);

}  // namespace isobit::codegen::attention
