// The schedules that are worth trying for a Map stage.
#pragma once

#include "codegen/route.h"

namespace isobit::codegen::map {

std::vector<Candidate> find_candidates(const Problem& problem, int stage,
                                       std::span<const int64_t> dyn, int breadth);

}  // namespace isobit::codegen::map
