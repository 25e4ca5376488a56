#include "codegen/dot/weight_map.h"

#include "codegen/plan/index_form.h"

namespace isobit::codegen::dot {

std::optional<TensorMap> map_weights(const Gemm& gemm, const Operand& weights, int box_columns,
                                     language::Program& program) {
  const std::vector<NodeId> indices = program[weights.load].operands;
  const std::vector<NodeId> shape = program.tensors[weights.tensor].shape;
  if (!gemm.is_aligned(weights) || !gemm.problem.layouts[weights.tensor].ordinary ||
      gemm.grouping.count == 0 || gemm.grouping.axes.size() > 1 ||
      indices.size() != gemm.grouping.axes.size() + 2) {
    return std::nullopt;
  }
  const bool is_grouped = !gemm.grouping.axes.empty();
  const int column_axis = is_grouped && gemm.grouping.axes[0] == 0 ? 1 : 0;
  // The positions that a variable takes on an axis, if they all exist.
  const auto walk = [&](int axis, VarId variable, int box) -> std::optional<TensorMap::Axis> {
    const auto run = plan::as_progression(program, indices[axis], variable);
    if (!run || run->start < 0 || run->step < 1 || run->step > 1024) return std::nullopt;
    const NodeId extent = *program.variables[variable].extent;
    const int64_t count = program.constant(extent).value_or(0);
    const bool is_whole_axis = extent == shape[axis] && run->start == 0 && run->step == 1;
    const int64_t room = program.constant(shape[axis]).value_or(0) - run->start;
    if (!is_whole_axis && (count == 0 || (count - 1) * run->step >= room)) return std::nullopt;
    return TensorMap::Axis{axis, run->start, run->step, extent, box};
  };
  const int line = 128 / gemm.element_bytes();
  const auto k = gemm.folds() ? TensorMap::Axis{weights.k_axis, 0, 1, gemm.depth, line}
                              : walk(weights.k_axis, weights.k, line);
  const auto column = walk(column_axis, gemm.column, box_columns);
  if (!k || !column) return std::nullopt;
  const TensorMap::Axis group{.axis = is_grouped ? gemm.grouping.axes[0] : column_axis,
                              .extent = program.integer(gemm.grouping.count)};
  return TensorMap{weights.tensor, {*k, *column, group}};
}

}  // namespace isobit::codegen::dot
