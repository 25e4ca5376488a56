// When one launch may work while the one before it still runs. Everything that decides it is here.
//
// From sm_90 a launch may begin while its predecessor drains. As a rule, a step waits for its
// predecessor before it touches memory, and only then lets its successor start. So when a step
// begins, all but its predecessor have ended. There are three exceptions:
//
// - A product may *start early*: it finds its tiles and reads weights before it waits.
// - A map between two products *releases first*: it lets the second product start before it waits
//   for the first. That product must then count both steps before it as its predecessor.
// - The launch that joins attention's segments finds its rows before it waits for the main loop.
#pragma once

#include <span>
#include <vector>

#include "codegen/codegen.h"

namespace isobit::codegen {

// Whether a Dot stage's tiles and weights depend on nothing that may still be running when it
// begins. It must wait for its inputs in any case, and for a fold's scales.
bool may_start_early(const Problem& problem, int stage);

// Whether it does so when its step follows these.
bool starts_early(const Problem& problem, int stage, std::span<const Step> before);

// Of the one step that does the Map stages up to `last_stage`, after these.
bool releases_first(const Problem& problem, int last_stage, std::span<const Step> before);

// The last `count` steps sort the rows of a Dot stage. Moves them ahead of a step that only
// prepares its inputs, so that the product can overlap that.
void hoist_sort(const Problem& problem, int stage, int count, std::vector<Step>& steps);

}  // namespace isobit::codegen
