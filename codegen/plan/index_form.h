// The compiler's one analysis of integer arithmetic: what an index is, however it is spelt.
//
// Ints wrap, so sums and constant multiples can be regrouped freely, and every answer here holds
// on the machine. The planner starts by giving equal forms equal nodes (plan/canonical.cpp).
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>

#include "language/ir.h"

namespace isobit::codegen::plan {

// constant + the sum of coefficient * atom. An atom is any Int that isn't a sum, a difference, a
// negation, a constant multiple or a shift to the left by a constant: a variable, a dyn size, a
// loaded index, a quotient or a remainder, for example.
struct IndexForm {
  int64_t constant = 0;
  std::map<language::NodeId, int64_t> terms;  // By atom. No coefficient is zero.

  friend bool operator==(const IndexForm&, const IndexForm&) = default;
};

// Of an Int. A sum of hundreds of operations counts as one atom, which bounds the work.
IndexForm form_of(const language::Program& program, language::NodeId id);

// How much the Int rises with each step of the variable: 0 if it doesn't vary with it, and nothing
// if the variable is inside another atom, as in i / 2.
std::optional<int64_t> coefficient_of(const language::Program& program, language::NodeId id,
                                      language::VarId variable);

struct Progression {
  int64_t start = 0;
  int64_t step = 0;
};

// The Int as start + step * variable, if nothing else varies it.
std::optional<Progression> as_progression(const language::Program& program, language::NodeId id,
                                          language::VarId variable);

// a - b, if that is a constant.
std::optional<int64_t> difference(const language::Program& program, language::NodeId a,
                                  language::NodeId b);

struct Division {
  language::NodeId dividend = 0;
  int64_t divisor = 1;  // Positive.
};

// Reads x / 8 and x >> 3 alike.
std::optional<Division> as_quotient(const language::Program& program, language::NodeId id);
// Reads x % 8 and x & 7 alike.
std::optional<Division> as_remainder(const language::Program& program, language::NodeId id);

// Whether the extent is a multiple of `divisor` at every dyn size.
bool is_multiple(const language::Program& program, language::NodeId extent, int64_t divisor);

// Both ends are included.
struct Interval {
  int64_t least = INT64_MIN;
  int64_t most = INT64_MAX;
};

// Bounds Ints by their variables' extents and their loads' dtypes. It ignores conditions.
class Intervals {
 public:
  explicit Intervals(const language::Program& program) : program_(program) {}

  Interval operator[](language::NodeId id);

 private:
  Interval derive(language::NodeId id);

  const language::Program& program_;
  std::unordered_map<language::NodeId, Interval> known_;
};

}  // namespace isobit::codegen::plan
