// What a program does with each tensor, read from its IR. It decides which inputs make sense for a
// kernel that the tuner has never seen, and how much work a call is.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "language/ir.h"
#include "support/target.h"
#include "tuner/checking/lengths.h"

namespace isobit::tuner {

struct TensorUse {
  struct Axis {
    language::TensorId tensor;
    int64_t extent;
  };

  std::vector<Axis> indexed;  // The axes that this tensor's values index.
  int64_t terms = 1;          // The length of the longest sum of which it is the weight.
  // Of 8-bit weights that a fold scales, and of their scales: the codes fill their range, and the
  // scales bring the results back to about 1.
  std::optional<double> deviation;
  // Of integers that are used as numbers, and never taken apart into bits. Random bits would make
  // each comparison go one way, and each float that is made of them huge.
  std::optional<int64_t> below;
  std::optional<Series> series;  // Of lengths and offsets that bound a loop.
  bool is_loaded = false;
  bool is_looked_up = false;  // Another tensor's values index it.
  bool is_reduced = false;    // One of its elements reaches many results.
  bool is_computed = false;   // It is stored from arithmetic, so its NaNs have no fixed payload.
};

// An entry for each of the program's tensors.
std::vector<TensorUse> usage_of(const language::Program& program, std::span<const int64_t> dyn);

struct Work {
  double evaluations = 0;   // Of any node.
  double matrix_flops = 0;  // Of the Dots. Those that the unit does at twice the rate count half.
};

// For a program with no Lets, such as a plan's.
Work work_of(const language::Program& program, std::span<const int64_t> dyn, MatrixUnit unit);

}  // namespace isobit::tuner
