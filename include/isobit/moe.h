// The text of the shipped `fused_experts` kernel under the options that a model needs.
// Calls and `isobit tune --model` both get it here, so that they meet at the same table entries.
#pragma once

#include <optional>
#include <string>

#include "isobit/dtype.h"
#include "isobit/options.h"

namespace isobit {

// How many weights share one scale, and the shape of the scales of weights that are [E, N, K].
enum class MoeScales : uint8_t {
  Block,    // [E, ceil(N / 128), ceil(K / 128)], over gate and up together
  Channel,  // [E, N]
  Tensor,   // [E]
};

struct MoeOptions {
  // One of those that fused_experts.kern lists.
  std::string activation = "silu";
  bool weight_on_input = false;  // The routing weight scales the expert's input, not its output.
  DType weights = DType::F32;    // Of the routing weights.

  // E4M3 or E4M3Fnuz: the dtype of the experts, and of their quantised inputs. The parameters are
  // then those of `moe_fp8`, which has the two weights' scales after those of `moe`.
  std::optional<DType> codes;
  MoeScales scales = MoeScales::Block;
  DType scale_dtype = DType::F32;

  // Each of these adds a parameter, in this order, after the others.
  bool expert_map = false;       // index[G]: from a global id to a local one, or -1.
  std::optional<DType> w1_bias;  // [E, 2*I]
  std::optional<DType> w2_bias;  // [E, H]

  // Any other option that fused_experts.kern declares, as in {{"interleaved", true}}.
  Options more;

  friend bool operator==(const MoeOptions&, const MoeOptions&) = default;
};

// A plain kernel, with every choice made and every function written out. With the default options
// it is the shipped `moe`, and with E4M3 codes alone `moe_fp8`. Throws ErrorKind::Argument for an
// option or a value that the layer doesn't take.
std::string moe_source(const MoeOptions& options);

}  // namespace isobit
