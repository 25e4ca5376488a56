// The mixture-of-experts layers of a model, as its Hugging Face config describes them. Planning,
// padding and the frameworks' adapters all start here, so that what is tuned is what is called.
// Everything here throws isobit::Error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "isobit/dtype.h"
#include "isobit/moe.h"
#include "isobit/options.h"

namespace isobit {

// What an expert computes, whatever its sizes, in the terms of `fused_experts`.
struct ExpertForm {
  std::string activation = "silu";
  bool gated = true;         // Without a gate, the activation is applied to the one projection.
  bool interleaved = false;  // Gate and up rows alternate. Otherwise they lie in halves.
  std::optional<float> limit;
  bool limit_after_activation = false;
  std::optional<float> alpha;  // Of "swigluoai".
  std::optional<float> gate_softcap;
  std::optional<float> up_softcap;
  bool has_biases = false;
  bool weight_on_input = false;
  bool normed = false;  // The model norms each expert's output before it is weighted.

  friend bool operator==(const ExpertForm&, const ExpertForm&) = default;
};

// The form's options for `fused_experts`, as MoeOptions::more takes them.
Options options_of(const ExpertForm& form);

// In the terms of `route`.
struct ModelRouter {
  int64_t choices = 0;  // The experts, and any that have no weights.
  std::string scoring = "softmax";
  bool renormalize = true;
  bool has_bias = false;
  int64_t groups = 1;
  int64_t top_groups = 1;
  float scale = 1;
  Options more;

  friend bool operator==(const ModelRouter&, const ModelRouter&) = default;
};

struct SharedExpert {
  int64_t width = 0;  // Of all the shared experts together.
  ExpertForm form;
  bool is_scaled = false;  // By the sigmoid of a gate of its own.

  friend bool operator==(const SharedExpert&, const SharedExpert&) = default;
};

struct ModelLayer {
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t hidden = 0;    // The model's channels.
  int64_t channels = 0;  // Those that the routed experts work in, which may be fewer.
  int64_t width = 0;
  ExpertForm form;
  std::optional<ModelRouter> router;  // None if `route` can't do what the model's router does.
  std::optional<SharedExpert> shared;

  friend bool operator==(const ModelLayer&, const ModelLayer&) = default;
};

// How the routed experts' weights are stored.
struct WeightFormat {
  // Empty for the model's dtype. Else "fp8", "mxfp4", "nvfp4", "int4", or the config's own word.
  std::string name;
  std::optional<MoeScales> fp8_scales;  // Set if they are FP8 that `fused_experts` takes.
  DType codes = DType::E4M3;
  // Set if they have 4 bits that pack() takes. It is the name of that Weights::format.
  std::string packed_from;
  int64_t group = 0;  // The inputs that share a scale, or 0 for a whole row.
  bool has_zeros = false;
  std::string left_out;  // A module that is left unquantised, and that may hold experts.
};

struct Model {
  std::string type;
  DType dtype = DType::BF16;
  WeightFormat weights;
  std::vector<ModelLayer> layers;  // Each different one, once.
  std::vector<std::string> notes;  // What was assumed, and what stays with the framework.
};

// From a config.json or its folder, and any hf_quant_config.json beside it. A dense model is
// refused, and so is an unknown key that could change a layer.
Model read_model(const std::string& path);

// The same from a config's text.
Model parse_model(std::string_view config);

// The forms of the experts alone, each once. It passes over sizes, routers and unknown keys, so it
// is for a caller that checks the forms against the model's own code.
std::vector<ExpertForm> parse_expert_forms(std::string_view config);

// The experts' format alone, from a config's text.
WeightFormat parse_weight_format(std::string_view config);

// As JSON, the table "families" of models' keys and traits, or "tensors" of checkpoints' names.
std::string model_table(std::string_view name);

}  // namespace isobit
