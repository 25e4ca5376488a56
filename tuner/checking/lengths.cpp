#include "tuner/checking/lengths.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "language/traits.h"

namespace isobit::tuner {

std::map<language::TensorId, Series> series_of_bounds(const language::Program& program,
                                                      std::span<const language::NodeId> nodes,
                                                      std::span<const int64_t> dyn) {
  using language::NodeId;
  using language::Op;
  std::set<NodeId, std::greater<>> parts;
  for (const NodeId id : nodes) {
    if (program[id].op == Op::Loop)
      parts.insert({program[id].operands[0], program[id].operands[1]});
  }
  const auto list_read_by = [&](NodeId id) -> std::optional<language::TensorId> {
    if (program[id].op != Op::Widen || program[id].type.kind != language::Type::Int) return {};
    const language::Node& load = program[program[id].operands[0]];
    if (load.op != Op::Load || load.operands.size() != 1) return {};
    return load.value;
  };

  language::TraitTable traits(program);
  std::map<language::TensorId, Series> found;
  std::set<language::TensorId> lists;
  int64_t longest = 0;
  for (const NodeId id : parts) {
    const language::Node& node = program[id];
    parts.insert(node.operands.begin(), node.operands.end());
    if (node.op == Op::Let) parts.insert(program.lets[node.value].body);
    if (const auto list = list_read_by(id)) lists.insert(*list);
    const bool compares = node.op == Op::Less || node.op == Op::LessEqual;
    for (size_t side = 0; (compares || node.op == Op::Min) && side < 2; ++side) {
      const NodeId own = node.operands[side];
      if (!compares && traits[own].is_extent())
        longest = std::max(longest, program.evaluate(own, dyn));
      const auto list = list_read_by(node.operands[1 - side]);
      if (!compares || !list || program[own].op != Op::Var) continue;
      if (const auto extent = program.variables[program[own].value].extent) {
        found[*list] = {0, program.evaluate(*extent, dyn)};
      }
    }
  }
  for (const language::TensorId list : lists) {
    if (longest > 0) found.emplace(list, Series{longest, longest});
  }
  return found;
}

}  // namespace isobit::tuner
