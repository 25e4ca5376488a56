// The shipped `route` kernel for a model's router. Calls and `isobit tune --model` both get it
// here, so that they meet at the same table entries.
#pragma once

#include <cstdint>
#include <string>

#include "isobit/kernel.h"
#include "isobit/options.h"

namespace isobit {

// As the arguments of Python's `route`, in docs/operations.md.
struct RouteOptions {
  int64_t top_k = 1;
  std::string scoring = "softmax";
  bool renormalize = true;
  bool has_bias = false;  // It adds the parameter `bias`, of the dtype B, after the logits.
  int64_t groups = 1;
  int64_t top_groups = 1;
  double scale = 1;
  Options more;  // Any other option that route.kern declares.
};

// All its sizes are bound, but for the logits' own. Throws for an unknown scoring or option.
Kernel route_kernel(const RouteOptions& options);

}  // namespace isobit
