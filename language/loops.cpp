#include "language/loops.h"

#include <algorithm>

namespace isobit::language {

std::vector<Carry> carries_of(const Program& program, const Node& loop) {
  std::vector<Carry> carries;
  for (size_t i = 2; i < loop.operands.size(); i += 3) {
    const NodeId carried = loop.operands[i];
    carries.push_back({static_cast<VarId>(program[carried].value), carried, loop.operands[i + 1],
                       loop.operands[i + 2]});
  }
  return carries;
}

std::vector<VarId> bound_variables(const Program& program, const Node& node) {
  if (!is_reduction(node.op)) return {};
  std::vector variables{static_cast<VarId>(node.value)};
  if (node.op != Op::Loop) return variables;
  for (const Carry& carry : carries_of(program, node)) variables.push_back(carry.variable);
  return variables;
}

bool is_inside_loop(const Program& program, NodeId id) {
  return std::ranges::any_of(program.free_variables(id), [&](VarId variable) {
    return program.variables[variable].is_carried;
  });
}

}  // namespace isobit::language
