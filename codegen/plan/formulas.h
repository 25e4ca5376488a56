// Weights that are an elementwise formula of codes and scales. A main loop computes them in
// registers, so they are never stored.
#pragma once

#include <optional>
#include <set>
#include <span>

#include "codegen/plan/graph.h"

namespace isobit::codegen::plan {

// Whether the value is a 16-bit float that is computed from an input's codes: its integers, its
// 8-bit floats, or its encoded elements. If `k` is given, some of them must vary with it.
bool is_formula_of_codes(const Program& program, NodeId value, std::optional<VarId> k = {});

std::set<TensorId> tensors_read_by(const Program& program, NodeId formula);

// One of the formula's Loads, whose indices that depend on the row choose a group of weights.
// Nothing if the formula depends on the row in any way but through those same indices.
std::optional<NodeId> grouping_load(const Program& program, NodeId formula, VarId k, VarId column,
                                    std::span<const VarId> rows);

}  // namespace isobit::codegen::plan
