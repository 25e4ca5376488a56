#include "language/let_extents.h"

#include <unordered_map>

namespace isobit::language {
namespace {

// Both ends are included, and are made of sizes alone.
struct Interval {
  NodeId low = 0;
  NodeId high = 0;
};

// It only proposes extents. The prover has the last word, so the intervals needn't be right.
class ExtentFinder {
 public:
  ExtentFinder(Program& program, TraitTable& traits, Prover& prover)
      : program_(program), traits_(traits), prover_(prover) {}

  std::optional<NodeId> extent_of(IndexUse use, bool tries_harder) {
    const Node index = program_[use.index];
    const bool bare = index.op == Op::Var;
    if (!bare && !prover_.implies(use.facts, apply(Op::LessEqual, number(0), use.index))) return {};
    std::optional<NodeId> best = bare ? program_.variables[index.value].extent : std::nullopt;
    std::vector<NodeId> candidates = limits_in(use.facts, use.index);
    if (const auto range = bare ? std::nullopt : interval(use.index)) {
      candidates.push_back(apply(Op::Add, range->high, number(1)));
    }
    if (tries_harder && !bare) {
      for (const VarId variable : program_.free_variables(use.index)) {
        candidates.push_back(*program_.variables[variable].extent);
      }
    }
    for (const NodeId candidate : candidates) {
      const bool holds = traits_[candidate].is_extent() &&
                         prover_.implies(use.facts, apply(Op::Less, use.index, candidate));
      if (holds) best = best ? smaller(*best, candidate) : candidate;
    }
    return best;
  }

  NodeId larger(NodeId a, NodeId b) {
    if (is_at_most(b, a)) return a;
    return is_at_most(a, b) ? b : apply(Op::Max, a, b);
  }

 private:
  NodeId apply(Op op, NodeId a, NodeId b) { return program_.apply(op, {a, b}); }
  NodeId number(int64_t value) { return program_.integer(value); }

  bool is_at_most(NodeId a, NodeId b) {
    return prover_.implies(program_.boolean(true), apply(Op::LessEqual, a, b));
  }

  // Where either may be the smaller, a static extent makes for simpler code.
  NodeId smaller(NodeId a, NodeId b) {
    if (is_at_most(a, b)) return a;
    if (is_at_most(b, a) || program_.constant(b)) return b;
    return program_.constant(a) ? a : apply(Op::Min, a, b);
  }

  // What the facts compare the index with, as exclusive bounds.
  std::vector<NodeId> limits_in(NodeId facts, NodeId index) {
    std::vector<NodeId> limits;
    const std::vector<NodeId> parts = reachable(program_, {&facts, 1});
    prover_.spend(parts.size());
    for (const NodeId id : parts) {
      const Node node = program_[id];
      if (node.op != Op::Less && node.op != Op::LessEqual) continue;
      const bool on_left = node.operands[0] == index;
      if (!on_left && node.operands[1] != index) continue;
      // With the index on the right, it is the comparison's opposite that bounds it.
      const bool inclusive = on_left == (node.op == Op::LessEqual);
      limits.push_back(apply(Op::Add, node.operands[on_left ? 1 : 0], number(inclusive ? 1 : 0)));
    }
    return limits;
  }

  std::optional<Interval> interval(NodeId id) {
    if (const auto found = intervals_.find(id); found != intervals_.end()) return found->second;
    const auto result = derive_interval(id);
    return intervals_[id] = result;
  }

  std::optional<Interval> derive_interval(NodeId id) {
    if (traits_[id].of_sizes) return Interval{id, id};
    const Node node = program_[id];
    if (node.op == Op::Var) {
      return Interval{number(0), apply(Op::Sub, *program_.variables[node.value].extent, number(1))};
    }
    if (!is_arithmetic(node.op)) return std::nullopt;
    const auto a = interval(node.operands[node.op == Op::Select ? 1 : 0]);
    const auto b = interval(node.operands.back());
    if (b && node.op == Op::Mod) return Interval{number(0), apply(Op::Sub, b->high, number(1))};
    if (b && node.op == Op::And) return Interval{number(0), b->high};
    if (!a || !b) return std::nullopt;
    switch (node.op) {
      case Op::Add:
      case Op::Mul:
      case Op::Shl:
      case Op::Min:
      case Op::Max:
        return Interval{apply(node.op, a->low, b->low), apply(node.op, a->high, b->high)};
      case Op::Sub:
      case Op::Div:
      case Op::Shr:
        return Interval{apply(node.op, a->low, b->high), apply(node.op, a->high, b->low)};
      case Op::Select:
        return Interval{apply(Op::Min, a->low, b->low), apply(Op::Max, a->high, b->high)};
      default:
        return std::nullopt;
    }
  }

  Program& program_;
  TraitTable& traits_;
  Prover& prover_;
  std::unordered_map<NodeId, std::optional<Interval>> intervals_;
};

}  // namespace

std::optional<NodeId> common_extent(Program& program, TraitTable& traits, Prover& prover,
                                    std::span<const IndexUse> uses, bool tries_harder) {
  ExtentFinder finder(program, traits, prover);
  std::optional<NodeId> common;
  for (const IndexUse& use : uses) {
    const auto extent = prover.exhausted() ? std::nullopt : finder.extent_of(use, tries_harder);
    if (!extent) return std::nullopt;
    common = common ? finder.larger(*common, *extent) : extent;
    if (!traits[*common].is_extent()) return std::nullopt;
  }
  return common ? std::optional(at_least_zero(program, *common)) : std::nullopt;
}

}  // namespace isobit::language
