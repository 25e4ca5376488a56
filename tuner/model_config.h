// The mixture-of-experts layer of a Hugging Face config.json.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "isobit/dtype.h"
#include "isobit/moe.h"

namespace isobit::tuner {

struct ModelConfig {
  struct Router {
    bool is_sigmoid = false;
    bool renormalizes = true;
    bool has_bias = false;
    int64_t groups = 1;
    int64_t top_groups = 1;
    float scale = 1;
  };

  std::string type;
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t shared_intermediate = 0;  // 0 if there is no shared expert.
  bool gates_shared_expert = false;
  // What `isobit pad` can widen: experts that have a width of their own in the config, and the
  // heads of MLA. `fixed_heads` counts any others.
  bool has_paddable_experts = false;
  int64_t fixed_heads = 0;
  DType dtype = DType::BF16;
  std::optional<MoeScales> fp8_scales;  // Set if the experts' weights are FP8.
  DType codes = DType::E4M3;
  std::string unquantized_experts;  // A module that FP8 leaves out, and that may hold experts.
  Router router;
  std::string activation;
  bool weight_on_input = false;
  bool has_expert_biases = false;
  std::vector<std::string> assumptions;
};

// From the file, or a folder that holds it. Throws ErrorKind::Argument for a dense model too.
ModelConfig read_model_config(const std::string& path);

}  // namespace isobit::tuner
