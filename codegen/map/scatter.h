// Makes scatters safe to run in parallel: only the highest of the writers that meet still writes.
#pragma once

#include <span>
#include <vector>

#include "codegen/map/launch.h"

namespace isobit::codegen::map {

// The variables in which two writers of one element may differ. None if writers never meet.
std::vector<language::VarId> rival_variables(const language::Program& program,
                                             const language::Store& store);

// The stores as passes with no races, to run in order. The last holds the stores themselves,
// split into blocks where blocks.h says so.
//
// A writer learns whether it wins by scanning its rivals, which is quadratic but needs no launch of
// its own. With `by_table`, or where rivals differ in several variables, two passes fill a
// temporary table with the winner of each place instead.
std::vector<Pass> settle_scatters(language::Program& program,
                                  std::span<const language::Store> stores, bool by_table);

}  // namespace isobit::codegen::map
