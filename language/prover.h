// Proves conditions on index variables and dyn sizes. It is sound, and gives up rather than be
// slow.
//
// It refutes the facts together with the opposite of the goal. Sums and constant multiples become
// linear inequalities. Any other Int is an unknown, which brings what is known of it as more facts.
// A fact with alternatives splits the search.
#pragma once

#include <cstdint>
#include <set>
#include <unordered_map>
#include <vector>

#include "language/inequalities.h"
#include "language/ir.h"
#include "language/traits.h"

namespace isobit::language {

class Prover {
 public:
  // It adds nodes to `program`.
  Prover(Program& program, TraitTable& traits) : program_(program), traits_(traits) {}

  // Whether the Bool `goal` holds wherever the Bool `facts` does.
  bool implies(NodeId facts, NodeId goal);

  // One kernel is allowed only so much work, the prover's own and its callers'.
  void spend(size_t steps) { spent_ += static_cast<int64_t>(steps); }
  bool exhausted() const;

 private:
  struct Branch {
    std::vector<NodeId> pending;                     // Bools that hold.
    std::vector<std::pair<NodeId, NodeId>> choices;  // Of each pair, one holds.
    std::vector<Affine> nonnegative;
    std::set<NodeId> seen;  // Bools taken from `pending`, and unknowns.
  };

  bool refute(Branch branch);
  void assume(Branch& branch, NodeId fact);
  void assume_ordered(Branch& branch, NodeId low, NodeId high, int64_t gap);
  NodeId negation(NodeId fact);
  NodeId known_about(NodeId unknown);
  NodeId known_about_division(NodeId unknown, Op op, NodeId a, NodeId b);
  const Affine& affine(NodeId id);
  double magnitude(NodeId id);

  NodeId both(NodeId a, NodeId b) { return program_.apply(Op::And, {a, b}); }
  NodeId either(NodeId a, NodeId b) { return program_.apply(Op::Or, {a, b}); }
  NodeId less(NodeId a, NodeId b) { return program_.apply(Op::Less, {a, b}); }
  NodeId at_most(NodeId a, NodeId b) { return program_.apply(Op::LessEqual, {a, b}); }
  NodeId equal(NodeId a, NodeId b) { return program_.apply(Op::Equal, {a, b}); }
  NodeId opposite(NodeId a) { return program_.apply(Op::Not, {a}); }

  Program& program_;
  TraitTable& traits_;
  std::unordered_map<NodeId, Affine> forms_;
  std::unordered_map<NodeId, double> magnitudes_;
  int64_t budget_ = 0;  // Left for this question.
  int64_t spent_ = 0;   // On all of them.
};

}  // namespace isobit::language
