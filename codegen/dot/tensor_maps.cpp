#include "codegen/dot/tensor_maps.h"

#include <algorithm>

#include "codegen/plan/index_form.h"

namespace isobit::codegen::dot {
namespace {

// The positions that a variable takes on an axis, if they all exist.
std::optional<TensorMap::Axis> walk(const language::Program& program, TensorId tensor, int axis,
                                    NodeId index, VarId variable, int box) {
  const NodeId length = program.tensors[tensor].shape[axis];
  const auto run = plan::as_progression(program, index, variable);
  if (!run || run->start < 0 || run->step < 1 || run->step > 1024) return std::nullopt;
  const NodeId extent = *program.variables[variable].extent;
  const int64_t count = program.constant(extent).value_or(0);
  const bool is_whole_axis = extent == length && run->start == 0 && run->step == 1;
  const int64_t room = program.constant(length).value_or(0) - run->start;
  if (!is_whole_axis && (count == 0 || (count - 1) * run->step >= room)) return std::nullopt;
  return TensorMap::Axis{axis, run->start, run->step, extent, box};
}

// `line` has the indices but for the last, which `k` describes. Lines go with `line_variable`, and
// matrices with `group_axes`.
std::optional<TensorMap> map_lines(const Gemm& gemm, TensorId tensor, std::span<const NodeId> line,
                                   const TensorMap::Axis& k, VarId line_variable,
                                   const std::vector<int>& group_axes, int box_lines,
                                   language::Program& program) {
  if (!gemm.problem.layouts[tensor].ordinary || gemm.grouping.count == 0 || group_axes.size() > 1 ||
      line.size() != group_axes.size() + 1) {
    return std::nullopt;
  }
  const bool is_grouped = !group_axes.empty();
  const int line_axis = is_grouped && group_axes[0] == 0 ? 1 : 0;
  const auto lines = walk(program, tensor, line_axis, line[line_axis], line_variable, box_lines);
  if (!lines) return std::nullopt;
  const TensorMap::Axis group{.axis = is_grouped ? group_axes[0] : line_axis,
                              .extent = program.integer(gemm.grouping.count)};
  return TensorMap{tensor, {k, *lines, group}};
}

std::optional<TensorMap> map_operand(const Gemm& gemm, const Operand& operand, VarId line_variable,
                                     const std::vector<int>& group_axes, int box_lines,
                                     language::Program& program) {
  if (!gemm.is_aligned(operand)) return std::nullopt;
  const std::vector<NodeId> indices = program[operand.load].operands;
  const int box = 128 / gemm.element_bytes();
  const auto k =
      gemm.folds() ? TensorMap::Axis{operand.k_axis, 0, 1, gemm.depth, box}
                   : walk(program, operand.tensor, operand.k_axis, indices.back(), operand.k, box);
  if (!k) return std::nullopt;
  return map_lines(gemm, operand.tensor, std::span(indices).first(indices.size() - 1), *k,
                   line_variable, group_axes, box_lines, program);
}

}  // namespace

std::optional<TensorMap> map_weights(const Gemm& gemm, const Operand& weights, int box_columns,
                                     language::Program& program) {
  return map_operand(gemm, weights, gemm.column, gemm.grouping.axes, box_columns, program);
}

std::optional<TensorMap> map_stream(const Gemm& gemm, const Stream& stream, int dot, int depth,
                                    int box_columns, language::Program& program) {
  const std::vector<NodeId>& line = stream.lines[dot];
  const int last = static_cast<int>(line.size());
  const int box = stream.window_pitch(depth) / size_of(program.tensors[stream.tensor].dtype);
  if (gemm.problem.layouts[stream.tensor].alignment != 16 || stream.window_bytes(depth) % 32 != 0 ||
      box > 256 || gemm.grouping.axes.size() > 1) {
    return std::nullopt;
  }
  std::vector<int> group_axes;
  for (const int axis : gemm.grouping.axes) {
    const NodeId index = gemm.program[gemm.weights[dot].load].operands[axis];
    const auto own = static_cast<int>(std::ranges::find(line, index) - line.begin());
    const std::vector<NodeId>& shape = program.tensors[stream.tensor].shape;
    if (own == last || program.constant(shape[own]) != gemm.grouping.count) return std::nullopt;
    group_axes.push_back(own);
  }
  return map_lines(gemm, stream.tensor, line,
                   {last, 0, 1, program.tensors[stream.tensor].shape.back(), box}, gemm.column,
                   group_axes, box_columns, program);
}

std::optional<TensorMap> map_input(const Gemm& gemm, int box_rows, language::Program& program) {
  if (!gemm.grouping.is_dense() || gemm.row_variables.size() != 1) return std::nullopt;
  return map_operand(gemm, gemm.input, gemm.row_variables[0], {}, box_rows, program);
}

}  // namespace isobit::codegen::dot
