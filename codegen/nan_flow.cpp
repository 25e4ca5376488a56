#include "codegen/nan_flow.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace isobit::codegen {
namespace {

using language::NodeId;
using language::Op;

// Past this many nodes a search gives up, which is safe, and keeps the whole pass linear.
constexpr size_t kSearchLimit = 64;

bool passes_nan(const language::Node& node) {
  constexpr Op kOps[] = {Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Fma,
                         Op::Neg, Op::Abs, Op::Min, Op::Max, Op::Sqrt};
  return node.type.kind == language::Type::Float && std::ranges::count(kOps, node.op) > 0;
}

class Flow {
 public:
  Flow(const language::Program& program, std::span<const NodeId> nodes) : program_(program) {
    for (const NodeId id : nodes) {
      for (const NodeId operand : program[id].operands) users_[operand].push_back(id);
    }
  }

  // `start`, and the nodes that it reaches through those that `follows` accepts.
  template <typename Predicate>
  std::vector<NodeId> spread(NodeId start, const Predicate& follows) {
    std::vector<NodeId> found{start};
    for (size_t i = 0; i < found.size(); ++i) {
      for (const NodeId user : users_[found[i]]) {
        if (found.size() == kSearchLimit) return found;
        if (std::ranges::count(found, user) == 0 && follows(user)) found.push_back(user);
      }
    }
    return found;
  }

  bool hides_nan(NodeId bits, std::span<const NodeId> roots) {
    const std::vector<NodeId> nans =
        spread(program_[bits].operands[0], [&](NodeId id) { return passes_nan(program_[id]); });
    const std::vector<NodeId> unsure =
        spread(bits, [&](NodeId id) { return std::ranges::count(nans, id) == 0; });
    // Conditions and indices decide what is read, and a root is seen by the caller.
    return unsure.size() < kSearchLimit &&
           std::ranges::none_of(
               unsure,
               [&](NodeId id) {
                 const language::Node& node = program_[id];
                 return node.type.kind == language::Type::Bool || node.op == Op::Load ||
                        is_reduction(node.op) || std::ranges::count(roots, id) > 0;
               });
  }

 private:
  const language::Program& program_;
  std::unordered_map<NodeId, std::vector<NodeId>> users_;
};

}  // namespace

std::unordered_set<NodeId> bits_that_hide_nans(const language::Program& program,
                                               std::span<const NodeId> roots) {
  const std::vector<NodeId> nodes = language::reachable(program, roots);
  Flow flow(program, nodes);
  std::unordered_set<NodeId> hiding;
  for (const NodeId id : nodes) {
    if (program[id].op == Op::Bits && flow.hides_nan(id, roots)) hiding.insert(id);
  }
  return hiding;
}

}  // namespace isobit::codegen
