// What the planner's passes ask of a store's expression graph, and how they edit it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "language/ir.h"

namespace isobit::codegen::plan {

using language::NodeId;
using language::Op;
using language::Program;
using language::Store;
using language::TensorId;
using language::VarId;

// Every node that the store's condition, indices and value reach, ascending.
std::vector<NodeId> nodes_of(const Program& program, const Store& store);
std::vector<NodeId> nodes_of(const Program& program, NodeId root);

bool has_dot(const Program& program, const Store& store);
// Whether any of these depends on loaded data.
bool reads_memory(const Program& program, std::span<const NodeId> roots);
bool loads_temporary(const Program& program, NodeId id);

// The node `column / length`, if the value varies along the store's last variable only through it.
// The MLIR route computes such a reduction once for each block.
std::optional<NodeId> column_block(const Program& program, const Store& store, NodeId value);

// Rebuilds the store's graph from the leaves up. `edit` gets each old node's id and the id of its
// rebuilt copy, and returns the node to use in its place.
using Edit = std::function<NodeId(NodeId old, NodeId rebuilt)>;
[[nodiscard]] Store rewrite(Program& program, Store store, const Edit& edit);

// `root` with each of the variables `from` replaced by its counterpart.
NodeId rename(Program& program, NodeId root, std::span<const VarId> from,
              std::span<const VarId> to);
bool same_extents(const Program& program, std::span<const VarId> left,
                  std::span<const VarId> right);

// How many points the variables' extents span, with every dyn size taken as large.
double volume(const Program& program, std::span<const VarId> variables);

// How a store would run a reduction or a let that is left inline.
struct Site {
  // A row is a line along the store's last variable, and computes what it shares just once.
  double evaluations = 0;
  bool in_reduction = false;
  bool is_dot_operand = false;
};

// The store's reductions and Let nodes, each before those inside it.
using Sites = std::map<NodeId, Site, std::greater<>>;
Sites find_sites(const Program& program, const Store& store);

// Appends a Temporary tensor over the variables' extents, and an unconditional store of `value`.
TensorId add_temporary(Program& program, const std::string& name,
                       const std::vector<VarId>& variables, NodeId value);

// The temporary's element at `indices`, as a value of the same type as `original`.
NodeId read_temporary(Program& program, TensorId tensor, std::vector<NodeId> indices,
                      NodeId original);

std::vector<NodeId> variable_nodes(Program& program, std::span<const VarId> variables);

}  // namespace isobit::codegen::plan
