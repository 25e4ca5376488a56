#include "codegen/dot/tensor_maps.h"

#include "codegen/plan/index_form.h"

namespace isobit::codegen::dot {
namespace {

// The operand's lines go with `line_variable`, and its matrices with `group_axes`.
std::optional<TensorMap> map_operand(const Gemm& gemm, const Operand& operand, VarId line_variable,
                                     const std::vector<int>& group_axes, int box_lines,
                                     language::Program& program) {
  const std::vector<NodeId> indices = program[operand.load].operands;
  const std::vector<NodeId> shape = program.tensors[operand.tensor].shape;
  if (!gemm.is_aligned(operand) || !gemm.problem.layouts[operand.tensor].ordinary ||
      gemm.grouping.count == 0 || group_axes.size() > 1 ||
      indices.size() != group_axes.size() + 2) {
    return std::nullopt;
  }
  const bool is_grouped = !group_axes.empty();
  const int line_axis = is_grouped && group_axes[0] == 0 ? 1 : 0;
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
  const auto k = gemm.folds() ? TensorMap::Axis{operand.k_axis, 0, 1, gemm.depth, line}
                              : walk(operand.k_axis, operand.k, line);
  const auto lines = walk(line_axis, line_variable, box_lines);
  if (!k || !lines) return std::nullopt;
  const TensorMap::Axis group{.axis = is_grouped ? group_axes[0] : line_axis,
                              .extent = program.integer(gemm.grouping.count)};
  return TensorMap{operand.tensor, {*k, *lines, group}};
}

}  // namespace

std::optional<TensorMap> map_weights(const Gemm& gemm, const Operand& weights, int box_columns,
                                     language::Program& program) {
  return map_operand(gemm, weights, gemm.column, gemm.grouping.axes, box_columns, program);
}

std::optional<TensorMap> map_input(const Gemm& gemm, int box_rows, language::Program& program) {
  if (!gemm.grouping.is_dense() || gemm.row_variables.size() != 1) return std::nullopt;
  return map_operand(gemm, gemm.input, gemm.row_variables[0], {}, box_rows, program);
}

}  // namespace isobit::codegen::dot
