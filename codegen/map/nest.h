// A store as a nest of loops: in which loop each node is computed, when, and under what conditions.
#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "language/ir.h"

namespace isobit::codegen::map {

// x[n * i] is still read with wide loads, up to this n.
inline constexpr int kMaxInterleave = 4;

struct Literal {
  language::NodeId condition = 0;
  bool holds = true;

  friend auto operator<=>(Literal, Literal) = default;
};

// The conditions that all the uses of a node are under, as far as they are known in its loop.
struct Guard {
  std::vector<Literal> literals;  // Sorted.
  // They imply that some use needs the node, so the checker's proofs of bounds apply.
  bool exact = true;
};

struct Scope {
  int parent = -1;
  std::optional<language::VarId> variable;
  bool may_be_empty = false;
  std::vector<language::NodeId> nodes;  // Those computed here and not further out.
  std::vector<int> reductions;          // The scopes of the reductions among them.
};

class Nest {
 public:
  // The outermost scope binds all the store's variables but the column, which may be absent.
  static constexpr int kRow = 0;
  static constexpr int kColumn = 1;

  struct Placement {
    int scope = kRow;
    // How many rounds of loads and reductions must come before it. All the loads of one phase can
    // be in flight together.
    int phase = 0;
    int order = 0;  // After all that it depends on, and after all earlier phases.
    Guard guard;
  };

  // With `has_column`, the store's last variable is the column. A rider is a second store, over all
  // the other variables, so it writes one element for each row.
  Nest(const language::Program& program, const language::Store& store, bool has_column,
       std::optional<language::Store> rider);

  const std::optional<language::Store>& rider() const { return rider_; }
  // The roots of both stores.
  const std::vector<language::NodeId>& roots() const { return roots_; }
  const language::Program& program() const { return program_; }
  const Placement& operator[](language::NodeId node) const { return placements_.at(node); }
  const Scope& scope(int id) const { return scopes_[id]; }
  int scope_count() const { return static_cast<int>(scopes_.size()); }
  int scope_of_variable(language::VarId variable) const { return binders_.at(variable); }
  // The extent of a scope's variable.
  language::NodeId extent(int scope) const;

  // The condition, as the literals that must all hold.
  std::vector<Literal> conjuncts(Literal literal) const;

  // Whether a load in this scope jumps, and doesn't just advance, as the variable does.
  bool strides_by(int scope, language::VarId variable) const;
  // The same, for the loads of the reductions inside a scope, at any depth.
  bool reductions_stride_by(int scope, language::VarId variable) const;

  // The operations in one turn of a scope, given the value of each extent.
  double work(int scope, const std::function<double(language::NodeId)>& count) const;

 private:
  int scope_of(language::NodeId node) const;
  bool encloses(int outer, int inner) const;
  void use(language::NodeId node, Guard guard, int from, std::optional<Literal> under = {});
  void place_operands(language::NodeId id);
  std::vector<language::NodeId> dependencies(language::NodeId id) const;
  void put_in_order(const std::vector<language::NodeId>& roots);
  void use_roots(const language::Store& store, int scope);

  const language::Program& program_;
  std::optional<language::Store> rider_;
  std::vector<language::NodeId> roots_;
  std::vector<Scope> scopes_;
  std::unordered_map<language::VarId, int> binders_;
  std::unordered_map<language::NodeId, Placement> placements_;
};

// Whether neighbouring values of the variable reach elements that are far apart.
bool jumps_with(const language::Program& program, std::span<const language::NodeId> indices,
                language::VarId variable);

}  // namespace isobit::codegen::map
