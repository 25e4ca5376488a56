#include "tuner/checking/integers.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "language/fold.h"
#include "language/limits.h"

namespace isobit::tuner {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::Program;
using language::TensorId;
using language::Type;

// Every float dtype but the 8-bit ones holds these, and products of two.
constexpr int64_t kSmallNumbers = 256;

// An Int, as a part that is loaded and a part that isn't.
struct Number {
  std::set<TensorId> sources;
  int64_t rest = 0;  // With loads at zero, and each variable at its last value.
  bool varies = false;
};

bool takes_apart(Op op) {
  constexpr Op kOps[] = {Op::Div, Op::Mod, Op::Shl, Op::Shr,
                         Op::And, Op::Or,  Op::Xor, Op::FromBits};
  return std::ranges::count(kOps, op) > 0;
}

int64_t magnitude(int64_t value) {
  return std::abs(std::clamp(value, -language::kMaxSize, language::kMaxSize));
}

class Ranges {
 public:
  Ranges(const Program& program, std::span<const int64_t> dyn) : program_(program), dyn_(dyn) {}

  void add(NodeId id) {
    const Node& node = program_[id];
    numbers_[id] = number_of(node);
    if (node.operands.empty() || program_[node.operands[0]].type.kind != Type::Int) return;
    const Number& a = numbers_[node.operands.front()];
    const Number& b = numbers_[node.operands.back()];
    if (takes_apart(node.op)) packed_.insert(a.sources.begin(), a.sources.end());
    if (node.op == Op::ToFloat) floats_.insert(a.sources.begin(), a.sources.end());
    // Loads that are compared with one another need no limit.
    if (node.type.kind != Type::Bool || (!a.sources.empty() && !b.sources.empty())) return;
    // A variable meets every value up to its last, but a constant needs values on both sides.
    const int64_t reach = magnitude(a.rest) + magnitude(b.rest);
    const int64_t below = (a.varies || b.varies ? reach : 2 * reach) + 2;
    for (const TensorId source : a.sources.empty() ? b.sources : a.sources) {
      compared_[source] = std::max(compared_[source], below);
    }
  }

  std::map<TensorId, int64_t> result() const {
    std::map<TensorId, int64_t> ranges = compared_;
    for (const TensorId source : floats_) {
      // Random bytes are small numbers already, and may be the codes of weights.
      if (size_of(program_.tensors[source].dtype) == 1) {
        ranges.erase(source);
      } else {
        ranges.emplace(source, kSmallNumbers);
      }
    }
    std::erase_if(ranges, [&](const auto& entry) { return packed_.contains(entry.first); });
    return ranges;
  }

 private:
  Number number_of(const Node& node) {
    if (node.op == Op::Let) return numbers_[program_.lets[node.value].body];
    if (node.op == Op::Load && class_of(node.type.dtype) != DTypeClass::Float) {
      return {{static_cast<TensorId>(node.value)}};
    }
    if (node.op == Op::Load || node.type.kind == Type::Float || node.type.kind == Type::Bool) {
      return {};
    }
    if (node.op == Op::Carried || node.op == Op::Result) return {.varies = true};
    if (node.op == Op::Const) return {{}, node.value};
    if (node.op == Op::Size) return {{}, dyn_[node.value]};
    if (node.op == Op::Var) {
      const auto extent = program_.variables[node.value].extent;
      return {{}, extent ? program_.evaluate(*extent, dyn_) - 1 : 0, true};
    }
    Number number = numbers_[node.operands.back()];
    const Number& other = numbers_[node.operands[is_conditional(node.op) ? 1 : 0]];
    number.sources.insert(other.sources.begin(), other.sources.end());
    number.varies |= other.varies;
    if (is_arithmetic(node.op) && node.op != Op::Select) {
      number.rest = language::apply_integer(node.op, other.rest, number.rest);
    }
    return number;
  }

  const Program& program_;
  std::span<const int64_t> dyn_;
  std::unordered_map<NodeId, Number> numbers_;
  std::map<TensorId, int64_t> compared_;
  std::set<TensorId> floats_;
  std::set<TensorId> packed_;
};

}  // namespace

std::map<TensorId, int64_t> ranges_of_integers(const Program& program,
                                               std::span<const NodeId> nodes,
                                               std::span<const int64_t> dyn) {
  Ranges ranges(program, dyn);
  for (const NodeId id : nodes) ranges.add(id);
  return ranges.result();
}

}  // namespace isobit::tuner
