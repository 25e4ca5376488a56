#include "tuner/checking/usage.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "language/loops.h"
#include "reference/matrix_unit.h"
#include "support/float8.h"
#include "support/function_ref.h"
#include "tuner/checking/integers.h"

namespace isobit::tuner {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::Program;
using language::TensorId;
using language::VarId;

int64_t extent_of(const Program& program, VarId variable, std::span<const int64_t> dyn) {
  const auto extent = program.variables[variable].extent;
  return extent ? program.evaluate(*extent, dyn) : 1;
}

class Analysis {
 public:
  Analysis(const Program& program, std::span<const int64_t> dyn)
      : program_(program), dyn_(dyn), uses_(program.tensors.size()) {}

  std::vector<TensorUse> run() && {
    const std::vector<NodeId> nodes = live_nodes();
    for (const NodeId id : nodes) {
      if (program_[id].op == Op::Let) note_arguments(program_[id]);
    }
    for (const NodeId id : nodes) {
      const Node& node = program_[id];
      if (language::is_reduction(node.op)) note_reduction(node);
      if (node.op != Op::Load) continue;
      uses_[node.value].is_loaded = true;
      note_indices(static_cast<TensorId>(node.value), node.operands, node.checked);
    }
    for (const language::Store& store : program_.stores) {
      note_indices(store.tensor, store.indices, store.checked);
      uses_[store.tensor].is_computed = is_computed(store.value);
    }
    for (const auto& [tensor, below] : ranges_of_integers(program_, nodes, dyn_)) {
      uses_[tensor].below = below;
    }
    for (const auto& [tensor, series] : series_of_bounds(program_, nodes, dyn_)) {
      uses_[tensor].series = series;
      uses_[tensor].indexed.clear();
    }
    return std::move(uses_);
  }

 private:
  std::vector<NodeId> live_nodes() const {
    std::vector<NodeId> roots;
    roots.reserve(program_.lets.size());
    for (const language::Let& let : program_.lets) roots.push_back(let.body);
    for (const language::Store& store : program_.stores) {
      std::ranges::copy(roots_of(store), std::back_inserter(roots));
    }
    return language::reachable(program_, roots);
  }

  void note_arguments(const Node& use) {
    const auto& parameters = program_.lets[use.value].parameters;
    for (size_t i = 0; i < parameters.size(); ++i) {
      arguments_[parameters[i]].push_back(use.operands[i]);
    }
  }

  // The tensors whose values flow into these nodes, other than as an index or a condition.
  std::set<TensorId> sources_of(std::vector<NodeId> pending) const {
    std::set<TensorId> sources;
    std::set<NodeId> seen;
    while (!pending.empty()) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (!seen.insert(id).second) continue;
      const Node& node = program_[id];
      if (node.op == Op::Load) {
        sources.insert(static_cast<TensorId>(node.value));
      } else if (node.op == Op::Let) {
        pending.push_back(program_.lets[node.value].body);
      } else if (node.op == Op::Select) {
        pending.insert(pending.end(), {node.operands[1], node.operands[2]});
      } else {
        const auto bound = arguments_.find(static_cast<VarId>(node.value));
        const bool is_parameter = node.op == Op::Var && bound != arguments_.end();
        std::ranges::copy(is_parameter ? bound->second : node.operands,
                          std::back_inserter(pending));
      }
    }
    return sources;
  }

  bool is_float(int64_t tensor) const {
    return class_of(program_.tensors[tensor].dtype) == DTypeClass::Float;
  }

  void note_indices(TensorId tensor, const std::vector<NodeId>& indices, uint8_t checked) {
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      if ((checked >> axis & 1) == 0) continue;
      const int64_t extent = program_.evaluate(program_.tensors[tensor].shape[axis], dyn_);
      for (const TensorId source : sources_of({indices[axis]})) {
        const bool is_encoded = program_.tensors[source].encoding != language::Encoding::Plain;
        if (is_float(source) || is_encoded) continue;
        uses_[source].indexed.push_back({tensor, extent});
        uses_[tensor].is_looked_up = true;
      }
    }
  }

  // Of the float tensors that the reduction loads in a wanted way, the last of the highest rank.
  std::optional<int64_t> chief_tensor(const Node& reduction,
                                      FunctionRef<bool(NodeId)> wanted) const {
    std::optional<std::pair<size_t, int64_t>> chief;
    for (const NodeId id : language::reachable(program_, reduction.operands)) {
      const Node& node = program_[id];
      if (node.op == Op::Load && is_float(node.value) && wanted(id)) {
        chief = std::max(chief, std::optional(std::pair(node.operands.size(), node.value)));
      }
    }
    return chief ? std::optional(chief->second) : std::nullopt;
  }

  void note_scaled_codes(const Node& fold) {
    constexpr double kDeviationsInRange = 3.5;
    const auto holds_codes = [&](NodeId load) { return is_float8(program_[load].type.dtype); };
    const auto scales = chief_tensor(fold, [&](NodeId load) { return !holds_codes(load); });
    for (const NodeId id : language::reachable(program_, fold.operands)) {
      const Node& dot = program_[id];
      const auto codes = dot.op == Op::Dot ? chief_tensor(dot, holds_codes) : std::nullopt;
      if (!codes || !scales) continue;
      const double terms =
          static_cast<double>(extent_of(program_, static_cast<VarId>(fold.value), dyn_)) *
          static_cast<double>(extent_of(program_, static_cast<VarId>(dot.value), dyn_));
      const double spread = format_of(program_.tensors[*codes].dtype).greatest / kDeviationsInRange;
      uses_[*codes].deviation = spread;
      uses_[*scales].deviation = 1 / (spread * std::sqrt(std::max(terms, 1.0)));
    }
  }

  // A sum's weight is the chief of the tensors that it runs along.
  void note_reduction(const Node& reduction) {
    for (const TensorId source : sources_of(reduction.operands)) uses_[source].is_reduced = true;
    if (reduction.op == Op::MaxOf || reduction.op == Op::Loop) return;
    if (reduction.op == Op::Fold) note_scaled_codes(reduction);
    const auto variable = static_cast<VarId>(reduction.value);
    const auto weight =
        chief_tensor(reduction, [&](NodeId load) { return program_.depends_on(load, variable); });
    if (!weight) return;
    int64_t& terms = uses_[*weight].terms;
    terms = std::max(terms, extent_of(program_, variable, dyn_));
  }

  bool is_computed(NodeId element) {
    const auto [known, is_new] = computed_.emplace(element, false);
    if (!is_new) return known->second;
    const Node& node = program_[element];
    switch (node.op) {
      case Op::Let:
        return known->second = is_computed(program_.lets[node.value].body);
      case Op::Select:
        return known->second = is_computed(node.operands[1]) || is_computed(node.operands[2]);
      case Op::Narrow:
      case Op::Exp2:
        return known->second = program_[node.operands[0]].op != Op::Const;
      default:
        return false;
    }
  }

  const Program& program_;
  std::span<const int64_t> dyn_;
  std::vector<TensorUse> uses_;
  std::map<VarId, std::vector<NodeId>> arguments_;  // What each let's parameters are given.
  std::map<NodeId, bool> computed_;
};

}  // namespace

std::vector<TensorUse> usage_of(const Program& program, std::span<const int64_t> dyn) {
  return Analysis(program, dyn).run();
}

Work work_of(const Program& program, std::span<const int64_t> dyn, MatrixUnit unit) {
  Work work;
  for (const language::Store& store : program.stores) {
    for (const NodeId id : language::reachable(program, roots_of(store))) {
      std::vector<VarId> variables = program.free_variables(id);
      if (language::is_reduction(program[id].op)) {
        variables.push_back(static_cast<VarId>(program[id].value));
      }
      double count = 1;
      for (const VarId variable : variables) count *= extent_of(program, variable, dyn);
      work.evaluations += count;
      // A loop's length is only assumed, and a floor must never be too high.
      if (program[id].op != Op::Dot || is_inside_loop(program, id)) continue;
      const DType dtype = program[program[id].operands[0]].type.dtype;
      work.matrix_flops += reference::has_float8_rule(unit, dtype) ? count : 2 * count;
    }
  }
  return work;
}

}  // namespace isobit::tuner
