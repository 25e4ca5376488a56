// Splits the terms of a fold of dots into what a main loop can load ahead of a block's sums: values
// of the row, values of the column and the group, and the arithmetic that joins them.
#pragma once

#include <span>
#include <vector>

#include "codegen/dot/gemm.h"

namespace isobit::codegen::dot {

// A stage of plain dots has no terms and no values.
struct Scaling {
  explicit Scaling(const Gemm& gemm);

  struct Term {
    NodeId dot = 0;
    std::vector<NodeId> factors;  // One that is added to the total, or the two of an fma.
  };

  // A copy of the Gemm's, in which all the terms have one variable for the block.
  language::Program program;
  VarId block = 0;
  std::vector<Term> terms;  // One for each dot.

  // The largest parts of the terms that are of one kind. Both kinds may depend on the block.
  std::vector<NodeId> row_values;
  std::vector<NodeId> column_values;
  // A power of two. Aligned runs of this many columns have the same column values.
  int columns = kBlockUnit;

  // The sizes of Product::RowScales and Product::ColumnScales, which are multiples of 4.
  int row_bytes() const;
  int column_bytes() const;
};

}  // namespace isobit::codegen::dot
