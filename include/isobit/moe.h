// The text of the shipped `moe` and `route` kernels under the options that real models need. Calls
// and `isobit tune --model` both get it here, so that they meet at the same table entries.
#pragma once

#include <optional>
#include <string>

#include "isobit/dtype.h"

namespace isobit {

struct MoeOptions {
  // "silu", "gelu", "gelu_tanh", or "swigluoai", whose gate and up rows are interleaved.
  std::string activation = "silu";
  bool weight_on_input = false;  // The routing weight scales the expert's input, not its output.
  DType weights = DType::F32;    // Of the routing weights.

  // Each of these adds a parameter, in this order, after those of `moe`.
  bool expert_map = false;       // index[G]: from a global id to a local one, or -1.
  std::optional<DType> w1_bias;  // [E, 2*I]
  std::optional<DType> w2_bias;  // [E, H]

  friend bool operator==(const MoeOptions&, const MoeOptions&) = default;
};

// With the default options, the shipped kernel's. Throws for an unknown activation.
std::string moe_source(const MoeOptions& options);

// `route` with its scale written in, and its bias of this dtype or left out.
std::string route_source(std::optional<DType> bias, float scale);

}  // namespace isobit
