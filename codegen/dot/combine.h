// Finds a stage that only adds up short runs of rows of the Dot stage before it, as an MoE layer
// adds a token's slots. A block that holds a whole run can do that too, and save a launch.
#pragma once

#include <optional>
#include <vector>

#include "codegen/plan.h"

namespace isobit::codegen::dot {

struct Combine {
  const language::Store* store = nullptr;  // The next stage's.
  int run = 0;                             // Rows that meet in one of its rows.
  std::vector<language::NodeId> loads;     // Where it reads the Dot stage's results.
};

// The Map stage after a Dot stage, if the two can be one step: nothing else reads the products,
// which then never reach memory, and they read nothing that it writes while other blocks still
// work.
const Stage* sole_reader(const Plan& plan, int stage);

// The Dot stage's column must be its last variable. The result refers to `plan`.
std::optional<Combine> find_combine(const Plan& plan, int stage);

}  // namespace isobit::codegen::dot
