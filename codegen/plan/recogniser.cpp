#include "codegen/plan/recogniser.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "codegen/plan/block_folds.h"
#include "codegen/plan/formulas.h"
#include "codegen/plan/index_form.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

// No dot has this many terms, so a longer block is as good as one of this length.
constexpr int64_t kLongestBlock = (int64_t{1} << 31) - kBlockUnit;

// A product whose operands a matrix unit can read where they lie.
struct Product {
  NodeId value = 0;
  NodeId dot = 0;
  std::vector<VarId> variables;  // The fold's, if there is one, and the dot's.
  std::array<Operand, 2> operands;
};

Obstacle unreadable(NodeId operand, std::string_view cause) {
  return {Obstacle::Unreadable, operand, std::string(cause)};
}

std::variant<Operand, Obstacle> read_operand(const Program& program, NodeId id,
                                             std::span<const VarId> variables) {
  const language::Node& load = program[id];
  if (is_masked(program, load)) return unreadable(id, "is under a `where`");
  const VarId k = variables.back();
  const auto as_formula = [&](std::string_view cause) -> std::variant<Operand, Obstacle> {
    if (variables.size() > 1 || !is_formula_of_codes(program, id, k)) return unreadable(id, cause);
    return Operand{.k = k, .k_axis = -1, .formula = id};
  };
  if (load.op != Op::Load) return as_formula("is computed");

  Operand operand{.load = id, .tensor = static_cast<TensorId>(load.value), .k = k};
  const auto moves = [&](NodeId index) { return program.depends_on(index, operand.k); };
  const auto index = std::ranges::find_if(load.operands, moves);
  const auto step = std::ranges::count_if(load.operands, moves) == 1
                        ? coefficient_of(program, *index, operand.k)
                        : std::nullopt;
  if (!step || reads_memory(program, {&*index, 1})) {
    return as_formula("doesn't step evenly along one axis");
  }
  operand.k_axis = static_cast<int>(index - load.operands.begin());
  operand.k_step = *step;
  if (variables.size() > 1) operand.block = variables.front();
  const IndexForm form = form_of(program, *index);
  if (form.terms.size() == variables.size()) operand.k_start = form.constant;
  return operand;
}

std::variant<Product, Obstacle> read_product(const Program& program, NodeId value) {
  Product product{value, block_dot(program, value).value_or(value)};
  if (product.dot != value) product.variables.push_back(static_cast<VarId>(program[value].value));
  product.variables.push_back(static_cast<VarId>(program[product.dot].value));
  const std::vector<NodeId>& loads = program[product.dot].operands;
  for (const int side : {0, 1}) {
    const auto operand = read_operand(program, loads[side], product.variables);
    if (const auto* obstacle = std::get_if<Obstacle>(&operand)) return *obstacle;
    product.operands[side] = std::get<Operand>(operand);
  }

  // The rows of a tile share their weights, so the terms of one operand must start at one place.
  const auto slides = [&](const Operand& operand) {
    if (operand.formula) return false;
    const NodeId index = program[operand.load].operands[operand.k_axis];
    return program.free_variables(index).size() > product.variables.size();
  };
  if (!std::ranges::all_of(product.operands, slides)) return product;
  const auto size = [&](NodeId load) { return volume(program, program.free_variables(load)); };
  return unreadable(std::ranges::min(loads, {}, size),
                    "starts at a place that varies, as the other one does");
}

// Whether two loads of weights differ only in the columns that they take of one matrix.
bool are_columns_of_one_matrix(const Program& program, NodeId first, NodeId second, NodeId input) {
  if (program[first].value != program[second].value) return false;
  std::set<VarId> columns;
  for (size_t axis = 0; axis < program[first].operands.size(); ++axis) {
    const std::array indices{program[first].operands[axis], program[second].operands[axis]};
    if (indices[0] == indices[1]) continue;
    for (const NodeId index : indices) {
      columns.insert(program.free_variables(index).begin(), program.free_variables(index).end());
    }
  }
  return columns.empty() || (columns.size() == 1 && !program.depends_on(input, *columns.begin()));
}

// Which operand of each product is the input.
using Sides = std::vector<int>;

// Each way in which one pass over an input serves all the products.
std::vector<Sides> find_inputs(Program& program, std::span<const Product> products) {
  if (products.size() == 1) return {{0}, {1}};
  const Product& first = products[0];
  const Product& second = products[1];
  if (!same_extents(program, first.variables, second.variables)) return {};
  const auto own = [&](int side) { return first.operands[side].value(); };
  const auto other = [&](int side) {
    return rename(program, second.operands[side].value(), second.variables, first.variables);
  };
  const auto go_together = [&](int i, int j) {
    const bool is_formula = first.operands[i].formula.has_value();
    if (is_formula != second.operands[j].formula.has_value()) return false;
    if (!is_formula) return are_columns_of_one_matrix(program, own(i), other(j), own(1 - i));
    return tensors_read_by(program, own(i)) == tensors_read_by(program, other(j));
  };
  std::vector<Sides> found;
  for (const int i : {0, 1}) {
    for (const int j : {0, 1}) {
      if (own(i) == other(j) && go_together(1 - i, 1 - j)) found.push_back({i, j});
    }
  }
  return found;
}

// The products with that input and that column, if the rows then choose their weights as a whole.
std::optional<Contraction> arrange(const Program& program, const Store& store,
                                   std::span<const Product> products, const Sides& sides,
                                   VarId column) {
  Contraction found{.row_variables = store.variables, .column = column};
  std::erase(found.row_variables, column);
  found.input = products[0].operands[sides[0]];
  if (program.depends_on(found.input.value(), column)) return std::nullopt;
  const auto uses_row = [&](NodeId index) {
    return std::ranges::any_of(found.row_variables,
                               [&](VarId row) { return program.depends_on(index, row); });
  };
  for (size_t i = 0; i < products.size(); ++i) {
    found.dots.push_back(products[i].dot);
    found.products.push_back(products[i].value);
    Operand& weights = found.weights.emplace_back(products[i].operands[1 - sides[i]]);
    if (weights.formula) {
      const auto load =
          grouping_load(program, *weights.formula, weights.k, column, found.row_variables);
      if (!load) return std::nullopt;
      weights.load = *load;
      weights.tensor = static_cast<TensorId>(program[*load].value);
      if (weights.tensor != found.weights[0].tensor) return std::nullopt;
    }
    const std::vector<NodeId>& indices = program[weights.load].operands;
    const std::vector<NodeId>& first = program[found.weights[0].load].operands;
    for (int axis = 0; axis < std::ssize(indices); ++axis) {
      if (!uses_row(indices[axis]) && !uses_row(first[axis])) continue;
      if (axis == weights.k_axis || program.depends_on(indices[axis], column) ||
          indices[axis] != first[axis]) {
        return std::nullopt;
      }
      if (i == 0) found.grouping.axes.push_back(axis);
    }
  }
  return found;
}

// Sets the grouping's count, or else gives the axis that makes the groups too many.
std::optional<int> count_groups(const Program& program, Contraction& found) {
  int& count = found.grouping.count;
  for (const int axis : found.grouping.axes) {
    const auto size = program.constant(program.tensors[found.weights[0].tensor].shape[axis]);
    if (!size || *size > kMaxGroups || *size * count > kMaxGroups) return axis;
    count *= static_cast<int>(*size);
  }
  return std::nullopt;
}

Obstacle too_many_groups(const Program& program, const Contraction& found, int axis) {
  const language::Tensor& tensor = program.tensors[found.weights[0].tensor];
  return {
      Obstacle::NoMatrix, found.dots[0],
      fmt::format(
          "the rows of a dot may choose among {} matrices at most, and their number can't be dyn",
          kMaxGroups),
      tensor.role == Role::Temporary
          ? "keep the row's indices out of one operand and out of the dot's `where`, and give "
            "a fold of dots a static length"
          : fmt::format("give axis {} of '{}' a smaller, static size", axis, tensor.name)};
}

void list_conjuncts(const Program& program, NodeId condition, std::vector<NodeId>& conjuncts) {
  if (program[condition].op == Op::And) {
    for (const NodeId part : program[condition].operands) list_conjuncts(program, part, conjuncts);
  } else if (program.constant(condition) != 1) {
    conjuncts.push_back(condition);
  }
}

void measure(const Program& program, const Store& store, Contraction& found) {
  const language::Tensor& input = program.tensors[found.input.tensor];
  found.dtype = input.dtype;
  found.columns = *program.variables[found.column].extent;
  found.depth = *program.variables[found.input.k].extent;
  if (found.input.block) {
    found.block_length = static_cast<int>(std::min(*program.constant(found.depth), kLongestBlock));
    found.depth = input.shape[found.input.k_axis];
  }
  std::vector<NodeId>& conditions = found.grouping.conditions;
  list_conjuncts(program, store.condition, conditions);
  std::erase_if(conditions, [&](NodeId part) { return program.depends_on(part, found.column); });
}

}  // namespace

bool is_portable(const Program& program, NodeId dot, MatrixUnit unit) {
  return unit == MatrixUnit::Portable || program[program[dot].operands[0]].type.dtype == DType::F32;
}

std::vector<NodeId> products_of(const Program& program, const Store& store) {
  std::vector<NodeId> products;
  std::set<NodeId> folded;
  const std::vector<NodeId> nodes = nodes_of(program, store);
  for (const NodeId id : nodes | std::views::reverse) {
    if (is_block_product(program, id)) {
      products.push_back(id);
      folded.insert(*block_dot(program, id));
    } else if (program[id].op == Op::Dot && !folded.contains(id)) {
      products.push_back(id);
    }
  }
  return products;
}

std::variant<Contraction, Obstacle> recognise(Program& program, const Store& store,
                                              std::span<const NodeId> products) {
  std::vector<Product> read;
  for (const NodeId value : products) {
    const auto product = read_product(program, value);
    if (const auto* obstacle = std::get_if<Obstacle>(&product)) return *obstacle;
    read.push_back(std::get<Product>(product));
  }
  std::ranges::sort(read, {}, &Product::dot);
  const std::vector<Sides> inputs = find_inputs(program, read);
  if (inputs.empty()) return Obstacle{Obstacle::Unrelated};

  Obstacle obstacle{Obstacle::NoMatrix, read[0].dot,
                    "a dot needs an index that only one operand uses, alone on its axis",
                    "give it the form dot(k: a[m, k], b[n, k])"};
  // The last variable that will do, since neighbouring columns are then neighbours in the output.
  for (const VarId column : store.variables | std::views::reverse) {
    for (const Sides& sides : inputs) {
      std::optional<Contraction> found = arrange(program, store, read, sides, column);
      if (!found) continue;
      if (found->input.formula) {
        return unreadable(*found->input.formula, "is computed, and isn't the product's weights");
      }
      if (const std::optional<int> axis = count_groups(program, *found)) {
        obstacle = too_many_groups(program, *found, *axis);
        continue;
      }
      measure(program, store, *found);
      return std::move(*found);
    }
  }
  for (const Operand& operand : read[0].operands) {
    if (read.size() > 1 || !operand.formula) continue;
    return unreadable(*operand.formula, "is computed, and rows don't choose it as a whole");
  }
  return obstacle;
}

}  // namespace isobit::codegen::plan
