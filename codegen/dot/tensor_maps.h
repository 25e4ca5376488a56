// Describes a product's operands to the copy engine (TMA). Both functions add extents to `program`,
// which is a copy of the Gemm's, and give nothing if the operand's layout won't do.
#pragma once

#include <optional>

#include "codegen/dot/gemm.h"

namespace isobit::codegen::dot {

// The axes are k, the column and the group. A box is 128 bytes of `box_columns` columns.
std::optional<TensorMap> map_weights(const Gemm& gemm, const Operand& weights, int box_columns,
                                     language::Program& program);

// Of a dense product whose rows are one axis. The axes are k, the row, and one of length 1.
std::optional<TensorMap> map_input(const Gemm& gemm, int box_rows, language::Program& program);

}  // namespace isobit::codegen::dot
