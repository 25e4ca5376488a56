// `top`, written in terms of the core IR's reductions.
#pragma once

#include <vector>

#include "language/ir.h"

namespace isobit::language {

// The values of `candidate` at which `condition` holds, in order of `score`, an Int or a Float.
// A higher score beats a lower one, any score beats NaN, and ties go to the lower candidate.
struct Contest {
  VarId candidate = 0;
  NodeId condition = 0;
  NodeId score = 0;
  Span span;
};

class Selections {
 public:
  explicit Selections(Program& program) : program_(program) {}

  // The candidate that exactly `place` others beat, or -1. This compares all pairs.
  NodeId select(const Contest& contest, NodeId place, bool place_is_loaded);

  // Where a selection needs only the first few places, finds them one after another instead.
  // Call it once the lets have their extents, which tell how many that is.
  void shorten();

 private:
  // A let whose last parameter is the place, and its contest in terms of the other parameters.
  struct Selection {
    size_t let = 0;
    Contest contest;
  };

  Program& program_;
  std::vector<Selection> selections_;
};

}  // namespace isobit::language
