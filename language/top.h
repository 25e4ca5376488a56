// `top`, written in terms of the core IR's reductions.
#pragma once

#include <unordered_map>
#include <vector>

#include "language/ir.h"

namespace isobit::language {

// An Int that orders scores as `<` does, with NaN below all. A Float's is a signed 32-bit word.
NodeId sort_key(Program& program, NodeId score);

// An entry is an Int with such a word in its high half and the candidate, reversed, in its low
// half. So no two are equal, and the better candidate has the greater one.
inline constexpr int64_t kMostEntries = 0xffffffff;
inline constexpr int64_t kNoEntry = INT64_MIN;
NodeId entry_of(Program& program, NodeId key, VarId candidate);
// -1 for kNoEntry.
NodeId candidate_of(Program& program, NodeId entry, Span span);

// The variables that tell one contest from another, such as a token's.
std::vector<VarId> row_variables(const Program& program, const Contest& contest);

class Selections {
 public:
  explicit Selections(Program& program) : program_(program) {}

  // The candidate that exactly `place` others beat, or -1. This compares all pairs.
  NodeId select(const Contest& contest, NodeId place, bool place_is_loaded);

  // Where a selection needs only the first few places, finds them one after another instead. Then
  // it lists them all in the program. Call it once the lets have their extents, which tell how
  // many places are needed.
  void shorten();

 private:
  Program& program_;
  std::vector<Selection> selections_;
  // By selection: the let whose body it is. Its last parameter is the place.
  std::unordered_map<size_t, size_t> lets_;
};

}  // namespace isobit::language
