// Finds values that vary with some variables only through one loaded index, such as an expert's
// dequantised weights. They take less room stored for each expert than for each token.
#pragma once

#include <optional>

#include "codegen/plan/graph.h"

namespace isobit::codegen::plan {

// The original is `table` with `variable` = `index`.
struct Lookup {
  NodeId table = 0;
  VarId variable = 0;  // Its last value stands for every index that is out of range.
  NodeId index = 0;
};

std::optional<Lookup> as_lookup(Program& program, NodeId value);

}  // namespace isobit::codegen::plan
