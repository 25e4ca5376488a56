#include "codegen/plan/loops.h"

#include <algorithm>

#include "language/loops.h"

namespace isobit::codegen::plan {

bool is_chained_dot(const Program& program, NodeId id) {
  return program[id].op == Op::Dot &&
         (program[id].operands.size() > 2 || is_inside_loop(program, id));
}

bool reaches_chained_dot(const Program& program, NodeId root) {
  return std::ranges::any_of(nodes_of(program, root),
                             [&](NodeId id) { return is_chained_dot(program, id); });
}

bool has_chained_dot(const Program& program, const Store& store) {
  return std::ranges::any_of(roots_of(store),
                             [&](NodeId root) { return reaches_chained_dot(program, root); });
}

}  // namespace isobit::codegen::plan
