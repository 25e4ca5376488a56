#include <algorithm>
#include <optional>

#include "codegen/plan/block_folds.h"
#include "codegen/plan/graph.h"
#include "codegen/plan/lookup.h"
#include "codegen/plan/loops.h"
#include "codegen/plan/passes.h"
#include "codegen/plan/recogniser.h"
#include "language/loops.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

// A value to move out of a store, and the variables that index its temporary.
struct Cut {
  NodeId value = 0;
  std::vector<VarId> variables;
  std::optional<VarId> dot_variable;  // If it is a Dot's operand.
  std::string reason;
};

VarId variable_of(const Program& program, NodeId reduction) {
  return static_cast<VarId>(program[reduction].value);
}

NodeId dot_of(const Program& program, NodeId product) {
  return block_dot(program, product).value_or(product);
}

// Finds the next value that has to leave one store.
class CutFinder {
 public:
  CutFinder(Program& program, const Store& store, MatrixUnit unit)
      : program_(program),
        store_(store),
        unit_(unit),
        sites_(find_sites(program, store)),
        products_(products_of(program, store)) {
    std::erase_if(products_, [&](NodeId id) { return reaches_chained_dot(program, id); });
  }

  std::optional<Cut> find() {
    for (const NodeId product : products_) {
      if (const auto place = wrong_place(product)) {
        return cut_at(narrowed(product), fmt::format("this product is stored, as it {}", *place));
      }
      const std::optional<Obstacle> obstacle = obstacle_to({product});
      if (!obstacle || obstacle->kind != Obstacle::Unreadable) continue;
      return cut_at(obstacle->node,
                    "this operand of a dot is stored first, as it " + obstacle->cause,
                    variable_of(program_, product));
    }
    if (const auto product = unpaired_product()) {
      return cut_at(narrowed(*product),
                    "this product is stored, as a launch does two only if they share their rows "
                    "and take columns of one matrix");
    }
    for (const auto& [id, site] : sites_) {
      if (is_in_product(id) || is_inside_loop(program_, id)) continue;
      if (!products_.empty() ||
          (has_chained_dot(program_, store_) && !reaches_chained_dot(program_, id))) {
        return cut_at(valued(id), "this reduction is stored, as a product's launch does no other");
      }
      Cut cut =
          cut_at(valued(id), "this reduction is stored, as it would be computed more than once");
      if (site.evaluations > volume(program_, cut.variables)) return cut;
    }
    return std::nullopt;
  }

 private:
  bool is_in_product(NodeId id) const {
    return std::ranges::any_of(products_, [&](NodeId product) {
      return id == product || (program_[id].op == Op::Dot && id == dot_of(program_, product));
    });
  }

  // A Loop has no value of its own, so its results leave one by one.
  NodeId valued(NodeId reduction) const {
    for (const NodeId id : nodes_of(program_, store_)) {
      if (program_[id].op == Op::Result && program_[id].operands[0] == reduction) return id;
    }
    return reduction;
  }

  bool contains(NodeId root, NodeId id) const {
    return std::ranges::binary_search(nodes_of(program_, root), id);
  }

  // Whether the store's `where` only leaves out whole rows of its one product, and can be known
  // before any stage has run. An operand that must be stored puts the answer off to the next cut.
  bool only_drops_rows() {
    const auto is_late = [&](NodeId id) {
      return is_reduction(program_[id].op) || loads_temporary(program_, id);
    };
    if (products_.size() > 1 ||
        std::ranges::any_of(nodes_of(program_, store_.condition), is_late)) {
      return false;
    }
    const auto found = recognise(program_, store_, products_);
    const auto* product = std::get_if<Contraction>(&found);
    return product ? !program_.depends_on(store_.condition, product->column)
                   : std::get<Obstacle>(found).kind == Obstacle::Unreadable;
  }

  std::optional<std::string_view> wrong_place(NodeId product) {
    if (sites_.at(product).in_reduction) return "is inside a reduction";
    const bool serves_many = program_.free_variables(product).size() < store_.variables.size();
    const bool has_where = program_.constant(store_.condition) != 1;
    if (is_scatter(program_, store_) || (has_where && (serves_many || !only_drops_rows()))) {
      return "goes to a scatter or a store with a `where`, and a matrix unit writes whole rows";
    }
    if (serves_many) return "serves many elements";
    return std::nullopt;
  }

  std::optional<Obstacle> obstacle_to(const std::vector<NodeId>& products) {
    auto found = recognise(program_, store_, products);
    auto* obstacle = std::get_if<Obstacle>(&found);
    return obstacle ? std::optional(std::move(*obstacle)) : std::nullopt;
  }

  bool can_pair(NodeId first, NodeId second) {
    const std::optional<Obstacle> obstacle = obstacle_to({first, second});
    return !obstacle || (obstacle->kind == Obstacle::NoMatrix &&
                         is_portable(program_, dot_of(program_, first), unit_));
  }

  // A product other than those that stay: a pair if there is one, or else the first.
  std::optional<NodeId> unpaired_product() {
    std::vector<NodeId> rest = products_;
    for (const NodeId first : products_) {
      for (const NodeId second : products_) {
        if (rest.size() < products_.size() || first <= second) continue;
        if (!can_pair(first, second)) continue;
        std::erase(rest, first);
        std::erase(rest, second);
      }
    }
    if (rest.empty() || products_.size() == 1) return std::nullopt;
    return rest.back();
  }

  // The nearest cast around the product that has no more elements, for it is cheaper to store.
  NodeId narrowed(NodeId product) const {
    for (const NodeId id : nodes_of(program_, store_)) {
      if (program_[id].op == Op::Narrow && id != store_.value &&
          program_.free_variables(id) == program_.free_variables(product) &&
          contains(id, product)) {
        return id;
      }
    }
    return product;
  }

  // The axes go from the outermost variable in. A Dot's operand always has that Dot's as an axis.
  Cut cut_at(NodeId value, std::string reason,
             std::optional<VarId> dot_variable = std::nullopt) const {
    std::vector<VarId> variables = store_.variables;
    for (const auto& [id, site] : sites_) {
      const VarId variable = variable_of(program_, id);
      if (std::ranges::count(variables, variable) == 0) variables.push_back(variable);
    }
    std::erase_if(variables, [&](VarId variable) {
      return variable != dot_variable && !program_.depends_on(value, variable);
    });
    return {value, std::move(variables), dot_variable, std::move(reason)};
  }

  Program& program_;
  const Store& store_;
  MatrixUnit unit_;
  Sites sites_;
  std::vector<NodeId> products_;
};

// Gives cuts their temporaries. Cuts that differ only in their variables' names share one.
class Temporaries {
 public:
  Temporaries(Program& program, Notes& notes) : program_(program), notes_(notes) {}

  NodeId read(const Cut& cut) {
    const auto lookup = cut.dot_variable ? as_lookup(program_, cut.value) : std::nullopt;
    if (!lookup || program_.depends_on(lookup->index, *cut.dot_variable)) {
      return read_temporary(program_, tensor_for(cut), variable_nodes(program_, cut.variables),
                            cut.value);
    }
    Cut table{
        lookup->table, cut.variables, {}, cut.reason + ", for every value of its loaded index"};
    std::erase_if(table.variables, [&](VarId v) { return program_.depends_on(lookup->index, v); });
    table.variables.insert(table.variables.begin(), lookup->variable);
    std::vector<NodeId> indices = variable_nodes(program_, table.variables);
    indices[0] = lookup->index;
    return read_temporary(program_, tensor_for(table), std::move(indices), cut.value);
  }

 private:
  TensorId tensor_for(const Cut& cut) {
    for (const auto& [earlier, tensor] : made_) {
      if (same_extents(program_, earlier.variables, cut.variables) &&
          rename(program_, earlier.value, earlier.variables, cut.variables) == cut.value) {
        return tensor;
      }
    }
    std::vector<VarId> fresh;
    fresh.reserve(cut.variables.size());
    for (const VarId variable : cut.variables) {
      fresh.push_back(program_.add_variable(program_.variables[variable]));
    }
    const NodeId value = rename(program_, cut.value, cut.variables, fresh);
    const TensorId tensor = add_temporary(program_, "value", fresh, value);
    notes_.push_back({program_[cut.value].span, cut.reason, tensor});
    return made_.emplace_back(cut, tensor).second;
  }

  Program& program_;
  Notes& notes_;
  std::vector<std::pair<Cut, TensorId>> made_;
};

}  // namespace

void split_stores(Program& program, MatrixUnit unit, Notes& notes) {
  Temporaries temporaries(program, notes);
  // Each cut appends a store, which gets its own turn.
  for (size_t i = 0; i < program.stores.size(); ++i) {
    while (const std::optional<Cut> cut = CutFinder(program, program.stores[i], unit).find()) {
      const NodeId stored = temporaries.read(*cut);
      program.stores[i] = rewrite(program, program.stores[i], [&](NodeId old, NodeId rebuilt) {
        return old == cut->value ? stored : rebuilt;
      });
    }
  }
}

}  // namespace isobit::codegen::plan
