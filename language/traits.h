// What the checker asks of a node and of all that is beneath it, worked out once for each node.
#pragma once

#include <vector>

#include "language/ir.h"

namespace isobit::language {

struct Traits {
  bool reads = false;     // It holds a Load or a Let.
  bool data = false;      // It reads, reduces or loops, so its value is beyond the prover.
  bool guards = false;    // A Bool that says something about sizes and index variables.
  bool of_sizes = false;  // An Int or a Bool made of constants and sizes alone.
  bool floats = false;    // An Int that becomes a Float without a cast.
  int chain = 1;          // The longest path to a leaf, through lets too.
  int terms = 1;          // Its size as a tree; it stops counting past kMaxExtentTerms.

  bool is_extent() const;
};

class TraitTable {
 public:
  explicit TraitTable(const Program& program) : program_(program) {}

  Traits operator[](NodeId id);

 private:
  Traits derive(const Node& node) const;

  const Program& program_;
  std::vector<Traits> traits_;
};

// Whether an extent's form alone shows that it is never negative.
bool is_plainly_nonnegative(const Program& program, NodeId extent);

// max(extent, 0)
NodeId at_least_zero(Program& program, NodeId extent);

}  // namespace isobit::language
