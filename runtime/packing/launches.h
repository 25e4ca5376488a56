// The launches that pack weights. Codes go a matrix at a time, so the workspace holds only one.
#pragma once

#include <optional>
#include <vector>

#include "isobit/pack.h"

namespace isobit::runtime {

struct PackLaunch {
  Kernel kernel;
  std::vector<TensorView> arguments;
};

struct PackLaunches {
  std::vector<PackLaunch>
      trials;       // They write only the scratch, and tell whether each matrix fits.
  TensorView fits;  // i32. Each trial writes the first element of a row.
  std::vector<PackLaunch> writes;
  size_t scratch_bytes = 0;
};

// With a null `scratch`, they can be compiled but not launched.
PackLaunches pack_launches(const Weights& weights, const Packed& into, void* scratch);

}  // namespace isobit::runtime
