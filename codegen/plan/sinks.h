// Finds out whether the launch of a Dot stage can do the next stage too.
#pragma once

#include "codegen/contraction.h"
#include "codegen/plan.h"

namespace isobit::codegen::plan {

Sinks find_sinks(const Plan& plan, int stage, const Contraction& contraction);

// `next` has two stores, and is the only reader of what `product` stores.
std::optional<Quantizer> find_quantizer(const language::Program& program,
                                        const language::Store& product, const Stage& next);

}  // namespace isobit::codegen::plan
