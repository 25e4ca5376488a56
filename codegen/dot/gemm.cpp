#include "codegen/dot/gemm.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "support/error.h"

namespace isobit::codegen::dot {
namespace {

using language::Node;
using language::Op;
using language::Program;

// No dot has this many terms, so a longer block is as good as one of this length.
constexpr int64_t kLongestBlock = (int64_t{1} << 31) - 128;

// The step of an index along a variable, and its start if nothing else varies it.
struct Line {
  int64_t step = 0;
  std::optional<int64_t> start;
};

std::optional<Line> as_line(const Program& program, NodeId index, VarId variable) {
  if (!program.depends_on(index, variable)) return Line{0, program.constant(index)};
  const Node& node = program[index];
  if (node.op == Op::Var) return Line{1, 0};
  if (node.op != Op::Add && node.op != Op::Sub && node.op != Op::Mul) return std::nullopt;
  auto a = as_line(program, node.operands[0], variable);
  auto b = as_line(program, node.operands[1], variable);
  if (!a || !b) return std::nullopt;
  const auto combine = [&](int64_t x, int64_t y) {
    const uint64_t left = x;
    const uint64_t right = y;
    if (node.op == Op::Mul) return static_cast<int64_t>(left * right);
    return static_cast<int64_t>(node.op == Op::Add ? left + right : left - right);
  };
  Line line;
  if (a->start && b->start) line.start = combine(*a->start, *b->start);
  if (node.op == Op::Mul) {
    if (a->step == 0) std::swap(a, b);
    if (b->step != 0 || !b->start) return std::nullopt;
    line.step = combine(a->step, *b->start);
  } else {
    line.step = combine(a->step, b->step);
  }
  return line;
}

Operand read_operand(const Problem& problem, NodeId product, NodeId dot, int side) {
  const Program& program = problem.plan.program;
  Operand operand{.load = program[dot].operands[side], .k = static_cast<VarId>(program[dot].value)};
  const Node& load = program[operand.load];
  operand.tensor = static_cast<TensorId>(load.value);
  const auto uses_k = [&](NodeId index) { return program.depends_on(index, operand.k); };
  const auto index = std::ranges::find_if(load.operands, uses_k);
  const auto line = std::ranges::count_if(load.operands, uses_k) == 1
                        ? as_line(program, *index, operand.k)
                        : std::nullopt;
  if (!line || reads_memory(program, {&*index, 1})) {
    const std::string& name = program.variables[operand.k].name;
    fail_at(*program.source, program[dot].span,
            fmt::format("on a matrix unit, '{}' must step evenly along one axis of '{}'", name,
                        program.tensors[operand.tensor].name),
            fmt::format("index one axis by '{}' plus a size, or write this dot as a sum", name));
  }
  operand.k_axis = static_cast<int>(index - load.operands.begin());
  operand.k_step = line->step;
  if (product != dot) operand.block = static_cast<VarId>(program[product].value);
  const int64_t start = operand.block ? 0 : line->start.value_or(1);
  const Layout layout = problem.layouts[operand.tensor];
  const int piece = 16 / size_of(program.tensors[operand.tensor].dtype);
  operand.aligned = index + 1 == load.operands.end() && layout.unit_stride &&
                    layout.alignment == 16 && line->step == 1 && start % piece == 0;
  return operand;
}

// Whether two operands are one expression, but for the names of their products' variables.
bool same_elements(const Program& program, const Operand& a, const Operand& b) {
  if (a.tensor != b.tensor || a.k_axis != b.k_axis) return false;
  Program copy = program;
  std::unordered_map<VarId, NodeId> names{{b.k, copy.variable(a.k)}};
  if (b.block) names[*b.block] = copy.variable(*a.block);
  return language::substitute(copy, b.load, names) == a.load;
}

void list_conjuncts(const Program& program, NodeId condition, std::vector<NodeId>& conjuncts) {
  if (program[condition].op == Op::And) {
    for (const NodeId part : program[condition].operands) list_conjuncts(program, part, conjuncts);
  } else if (program.constant(condition) != 1) {
    conjuncts.push_back(condition);
  }
}

}  // namespace

bool reads_memory(const Program& program, std::span<const NodeId> indices) {
  return std::ranges::any_of(language::reachable(program, indices),
                             [&](NodeId id) { return program[id].op == Op::Load; });
}

std::optional<Progression> as_progression(const Program& program, NodeId index, VarId variable) {
  const auto line = as_line(program, index, variable);
  if (!line || !line->start) return std::nullopt;
  return Progression{*line->start, line->step};
}

Gemm::Gemm(const Problem& problem, int stage)
    : problem(problem),
      program(problem.plan.program),
      store(problem.plan.stages[stage].stores.front()),
      stage(stage) {
  find_products();
  choose_column();
  columns = *program.variables[column].extent;
  depth = *program.variables[input.k].extent;
  if (input.block) {
    const int64_t length = *program.constant(depth);
    depth = program.tensors[input.tensor].shape[input.k_axis];
    block_length = static_cast<int>(std::min(length, kLongestBlock));
  }
  dtype = program.tensors[input.tensor].dtype;
  list_conjuncts(program, store.condition, row_conditions);
  std::erase_if(row_conditions, [&](NodeId part) { return program.depends_on(part, column); });
  if (column == store.variables.back()) combine = find_combine(problem.plan, stage);
}

void Gemm::find_products() {
  for (const NodeId id : language::reachable(program, {&store.value, 1})) {
    if (program[id].op == Op::Dot) {
      dots.push_back(id);
      products.push_back(id);
    } else if (program[id].op == Op::Fold) {
      const std::vector<NodeId> parts = language::reachable(program, {&id, 1});
      const auto is_part = [&](NodeId product) {
        return std::ranges::binary_search(parts, product);
      };
      std::ranges::replace_if(products, is_part, id);
    }
  }
}

// The last variable that will do, since neighbouring columns are then neighbours in the output.
void Gemm::choose_column() {
  std::string cause = "a dot needs an index that only one operand uses, alone on its axis";
  std::string remedy = "give it the form dot(k: a[m, k], b[n, k])";
  for (const VarId candidate : store.variables | std::views::reverse) {
    if (!try_column(candidate)) continue;
    const std::optional<int> axis = count_groups();
    if (!axis) return;
    const language::Tensor& tensor = program.tensors[weights[0].tensor];
    cause = fmt::format(
        "the rows of a dot may choose among {} matrices at most, and their number can't be dyn",
        kMaxGroups);
    remedy = tensor.role == Role::Temporary
                 ? "keep the row's indices out of one operand and out of the dot's `where`, and "
                   "give a fold of dots a static length"
                 : fmt::format("give axis {} of '{}' a smaller, static size", *axis, tensor.name);
  }
  fail_at(*program.source, program[dots[0]].span, "on a matrix unit, " + cause,
          remedy + ", or write it as a sum of products");
}

bool Gemm::try_column(VarId candidate) {
  column = candidate;
  row_variables = store.variables;
  std::erase(row_variables, column);
  const auto uses_row = [&](NodeId index) {
    return std::ranges::any_of(row_variables,
                               [&](VarId v) { return program.depends_on(index, v); });
  };
  weights.clear();
  for (int i = 0; i < dot_count(); ++i) {
    Operand rows = read_operand(problem, products[i], dots[i], 0);
    Operand lines = read_operand(problem, products[i], dots[i], 1);
    if (program.depends_on(rows.load, column)) std::swap(rows, lines);
    if (program.depends_on(rows.load, column)) return false;

    const std::vector<NodeId>& indices = program[lines.load].operands;
    std::vector<int> axes;
    for (int axis = 0; axis < std::ssize(indices); ++axis) {
      if (!uses_row(indices[axis])) continue;
      if (axis == lines.k_axis || program.depends_on(indices[axis], column)) return false;
      axes.push_back(axis);
    }
    if (weights.empty()) {
      input = rows;
      group_axes = axes;
    } else {
      const Operand& first = weights[0];
      const auto differs = [&](int axis) {
        return indices[axis] != program[first.load].operands[axis];
      };
      if (!same_elements(program, input, rows) || lines.tensor != first.tensor ||
          lines.k_axis != first.k_axis || lines.k_step != first.k_step || axes != group_axes ||
          std::ranges::any_of(axes, differs)) {
        return false;
      }
    }
    weights.push_back(lines);
  }
  return true;
}

std::optional<int> Gemm::count_groups() {
  groups = 1;
  for (const int axis : group_axes) {
    const auto size = program.constant(program.tensors[weights[0].tensor].shape[axis]);
    if (!size || *size > kMaxGroups || *size * groups > kMaxGroups) return axis;
    groups *= static_cast<int>(*size);
  }
  return std::nullopt;
}

bool Gemm::output_is_aligned() const {
  const Layout layout = problem.layouts[store.tensor];
  return size_of(program.tensors[store.tensor].dtype) == 2 && column == store.variables.back() &&
         layout.unit_stride && layout.alignment == 16 &&
         program.constant(columns).value_or(1) % 8 == 0;
}

bool Gemm::may_start_early() const {
  if (stage == 0) return false;
  // The step before must be launched whenever this one is: it writes an input that can't be empty.
  const std::vector<Stage>& stages = problem.plan.stages;
  const std::vector<NodeId>& indices = program[input.load].operands;
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    const Node& index = program[indices[axis]];
    const NodeId size = program.tensors[input.tensor].shape[axis];
    const bool has_rows = index.op == Op::Var && program.variables[index.value].extent == size &&
                          std::ranges::count(row_variables, index.value) > 0;
    if (!has_rows && program.constant(size).value_or(0) == 0) return false;
  }
  if (std::ranges::count(stages[stage - 1].stores, input.tensor, &language::Store::tensor) == 0) {
    return false;
  }

  // That step may do any of the stages back to the last product, or release this one while that
  // product runs. If the product weren't launched, some earlier step would be running instead.
  const auto is_never_empty = [&](VarId variable) {
    const NodeId extent = *program.variables[variable].extent;
    return program.constant(extent).value_or(0) > 0 ||
           std::ranges::any_of(row_variables,
                               [&](VarId row) { return program.variables[row].extent == extent; });
  };
  std::vector<int64_t> written;
  for (int before = stage - 1; before >= 0; --before) {
    for (const language::Store& other : stages[before].stores) written.push_back(other.tensor);
    if (stages[before].kind != Stage::Dot) continue;
    if (!std::ranges::all_of(stages[before].stores.front().variables, is_never_empty)) return false;
    break;
  }
  const auto reads_written = [&](std::vector<NodeId> pending) {
    for (std::set<NodeId> seen; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      const Node& node = program[id];
      if (is_reduction(node.op) || !seen.insert(id).second) continue;
      if (node.op == Op::Load && std::ranges::count(written, node.value) > 0) return true;
      pending.insert(pending.end(), node.operands.begin(), node.operands.end());
    }
    return false;
  };
  std::vector<NodeId> early = indices;
  early.insert(early.end(),
               {store.value, store.condition, weights.front().load, weights.back().load});
  return !reads_written(early);
}

int64_t Gemm::rows(std::span<const int64_t> dyn) const {
  int64_t count = 1;
  for (const VarId v : row_variables) count *= program.evaluate(*program.variables[v].extent, dyn);
  return count;
}

NodeId Gemm::rows(Program& copy) const {
  NodeId count = copy.integer(1);
  for (const VarId v : row_variables) {
    count = copy.apply(Op::Mul, {count, *program.variables[v].extent});
  }
  return count;
}

}  // namespace isobit::codegen::dot
