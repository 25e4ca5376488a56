// The interpreter of the core IR. Its bits are the ones that every compiled kernel must give.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "isobit/tensor.h"
#include "language/ir.h"
#include "support/target.h"

namespace isobit::reference {

struct Options {
  MatrixUnit unit = MatrixUnit::Portable;
  // For each tensor, the positions on its first axis to compute; the rest is left untouched.
  // A tensor with no entry or with nullopt, and the target of a scatter, is computed whole.
  std::vector<std::optional<std::vector<int64_t>>> rows;
  // Makes an out-of-range loaded index an error that names the argument and the position.
  bool check_indices = false;
};

// Runs the stores in order. `tensors` has a view of host memory for each of the program's tensors.
void interpret(const language::Program& program, std::span<const TensorView> tensors,
               std::span<const int64_t> dyn, const Options& options = {});

// Options::check_indices on its own. It writes nothing, and evaluates only the loaded indices and
// the conditions around them, so it takes little time even for a large kernel.
void check_indices(const language::Program& program, std::span<const TensorView> tensors,
                   std::span<const int64_t> dyn, MatrixUnit unit = MatrixUnit::Portable);

}  // namespace isobit::reference
