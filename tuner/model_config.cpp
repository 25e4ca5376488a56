#include "tuner/model_config.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "support/error.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"
#include "templates/templates.h"

namespace isobit::tuner {
namespace {

using nlohmann::json;
using Keys = std::initializer_list<std::string_view>;

constexpr int64_t kMaxFileBytes = 16 << 20;
constexpr int64_t kMaxSize = 1 << 24;

// What a model's code does whatever its config says, or where it says nothing.
enum Trait : unsigned {
  kSigmoid = 1 << 0,
  kRouterBias = 1 << 1,
  kRenormalizes = 1 << 2,  // Unless `norm_topk_prob` says otherwise.
  kGatedSharedExpert = 1 << 3,
  kWeightOnInput = 1 << 4,
  kSharedExpertLikeOthers = 1 << 5,
  kGptOssExperts = 1 << 6,  // Biases and a clamped SwiGLU, although the config says "silu".
};

constexpr unsigned kLikeDeepSeek = kSigmoid | kRouterBias | kRenormalizes;
constexpr unsigned kLikeLlama4 = kSigmoid | kWeightOnInput | kSharedExpertLikeOthers;

constexpr std::array<std::pair<std::string_view, unsigned>, 18> kFamilies{{
    {"deepseek_v3", kLikeDeepSeek},
    {"deepseek_v32", kLikeDeepSeek},
    {"glm4_moe", kLikeDeepSeek},
    {"glm4_moe_lite", kLikeDeepSeek},
    {"glm4v_moe", kLikeDeepSeek},
    {"glm4v_moe_text", kLikeDeepSeek},
    {"glm_moe_dsa", kLikeDeepSeek},
    {"gpt_oss", kRenormalizes | kGptOssExperts},
    {"kimi_k2", kLikeDeepSeek},
    {"llama4", kLikeLlama4},
    {"llama4_text", kLikeLlama4},
    {"minimax_m2", kLikeDeepSeek},
    {"mixtral", kRenormalizes},
    {"olmoe", 0},
    {"qwen3_5_moe", kRenormalizes | kGatedSharedExpert},
    {"qwen3_5_moe_text", kRenormalizes | kGatedSharedExpert},
    {"qwen3_moe", 0},
    {"qwen3_next", kRenormalizes | kGatedSharedExpert},
}};

// The path of keys, of any depth, under which an unknown family counts its experts. Empty if none.
std::string expert_count_in(const json& object) {
  if (!object.is_object()) return {};
  for (const auto& [key, value] : object.items()) {
    if (key.ends_with("num_experts") && value.is_number() && value > 1) return key;
    if (std::string inner = expert_count_in(value); !inner.empty())
      return fmt::format("{}.{}", key, inner);
  }
  return {};
}

// Looks in `text_config`, where multimodal models keep their decoder, and then at the top.
class Fields {
 public:
  Fields(json document, std::string path) : top_(std::move(document)), path_(std::move(path)) {
    if (!top_.is_object()) refuse("the file", top_, "an object");
    if (const auto nested = top_.find("text_config"); nested != top_.end()) nested_ = *nested;
  }

  json find(std::string_view key) const {
    for (const json* object : {&nested_, &top_}) {
      const auto found = object->find(key);
      if (found != object->end() && !found->is_null()) return *found;
    }
    return nullptr;
  }

  // The keys are names for one quantity, so they must agree.
  std::optional<int64_t> size(Keys keys) const {
    std::optional<int64_t> result;
    for (const std::string_view key : keys) {
      const json value = find(key);
      if (value.is_null()) continue;
      const auto size = json_integer(value);
      if (!size || *size < 0 || *size > kMaxSize) refuse(key, value, "a whole number up to 2^24");
      if (result && result != size) {
        fail(ErrorKind::Argument, "{} gives both {} and {} for {}; keep one", path_, *result, *size,
             fmt::join(keys, " or "));
      }
      result = size;
    }
    return result;
  }

  int64_t required_size(Keys keys) const {
    const int64_t value = size(keys).value_or(0);
    if (value == 0) fail(ErrorKind::Argument, "{} gives no {}", path_, fmt::join(keys, " or "));
    return value;
  }

  // The first of the keys, in lower case. Empty if there is none.
  std::string word(Keys keys) const {
    for (const std::string_view key : keys) {
      const json value = find(key);
      if (value.is_string()) return lowercase(trim(value.get_ref<const std::string&>()));
      if (!value.is_null()) refuse(key, value, "a string");
    }
    return {};
  }

  bool flag(std::string_view key, bool otherwise) const {
    const json value = find(key);
    if (value.is_null()) return otherwise;
    const std::string text = value.is_string() ? word({key}) : value.dump();
    if (text == "true" || text == "1") return true;
    if (text != "false" && text != "0") refuse(key, value, "true or false");
    return false;
  }

  float factor(std::string_view key) const {
    const json value = find(key);
    if (value.is_null()) return 1;
    const std::string text = value.is_string() ? word({key}) : value.dump();
    double number = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
    if (*end != '\0' || !(number > 0 && number < 1e30)) refuse(key, value, "a positive number");
    return static_cast<float>(number);
  }

  std::string other_expert_count() const { return expert_count_in(top_); }

  [[noreturn]] void refuse(std::string_view key, const json& value, std::string_view wanted) const {
    fail(ErrorKind::Argument, "{}: {} is {}, not {}", path_, key, json_excerpt(value), wanted);
  }

 private:
  json top_;
  json nested_;
  std::string path_;
};

unsigned traits_of(const Fields& fields, ModelConfig& model) {
  const auto* family =
      std::ranges::find(kFamilies, model.type, [](auto& one) { return one.first; });
  if (family != kFamilies.end()) return family->second;
  model.assumptions.push_back(
      fmt::format("the model type '{}' is unknown, so its keys were taken at their word: where "
                  "they are silent, softmax routing, renormalised, and SwiGLU experts with no bias",
                  model.type));
  return kRenormalizes | (fields.word({"scoring_func"}) == "sigmoid" ? kSigmoid : 0) |
         (fields.word({"topk_method"}) == "noaux_tc" ? kRouterBias : 0) |
         (fields.flag("use_routing_bias", false) ? kRouterBias : 0) |
         (fields.size({"shared_expert_intermediate_size"}) ? kGatedSharedExpert : 0);
}

ModelConfig::Router router_of(const Fields& fields, unsigned traits) {
  ModelConfig::Router router{.is_sigmoid = (traits & kSigmoid) != 0,
                             .renormalizes = fields.flag("norm_topk_prob", traits & kRenormalizes),
                             .has_bias = (traits & kRouterBias) != 0,
                             .groups = std::max<int64_t>(fields.size({"n_group"}).value_or(1), 1),
                             .scale = fields.factor("routed_scaling_factor")};
  // DeepSeek-V2's code then passes over `n_group`. The routers with a bias don't read the method.
  if (!router.has_bias && fields.word({"topk_method"}) == "greedy") router.groups = 1;
  router.top_groups = router.groups == 1 ? 1 : fields.required_size({"topk_group"});
  return router;
}

std::string activation_of(const Fields& fields, unsigned traits) {
  if (traits & kGptOssExperts) return "swigluoai";
  std::string name = fields.word({"hidden_act", "hidden_activation"});
  if (name.empty() || name == "silu" || name == "swish") return "silu";
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return "gelu_tanh";
  if (templates::activation_source(name)) return name;
  fields.refuse("hidden_act", name,
                fmt::format("one of {}", fmt::join(templates::activation_names(), ", ")));
}

std::optional<MoeScales> scales_named(std::string_view strategy, const json& block) {
  const bool is_128_square = block.is_array() && block.size() == 2 &&
                             json_integer(block[0]) == 128 && json_integer(block[1]) == 128;
  if (strategy == "block" && is_128_square) return MoeScales::Block;
  if (strategy == "channel") return MoeScales::Channel;
  if (strategy == "tensor") return MoeScales::Tensor;
  return std::nullopt;
}

// Groups of layers may each have a format. Which of them holds the experts isn't known here.
std::optional<MoeScales> compressed_tensors_scales(const json& groups, const std::string& path) {
  if (!groups.is_object() || groups.size() != 1) return std::nullopt;
  const json format = Fields(groups.front(), path).find("weights");
  if (!format.is_object()) return std::nullopt;
  const Fields weights(format, path);
  if (weights.word({"type"}) != "float" || weights.size({"num_bits"}) != 8) return std::nullopt;
  return scales_named(weights.word({"strategy"}), weights.find("block_structure"));
}

std::optional<MoeScales> fp8_scales_of(const Fields& quantization, const std::string& path) {
  const std::string method = quantization.word({"quant_method"});
  if (method == "compressed-tensors") {
    return compressed_tensors_scales(quantization.find("config_groups"), path);
  }
  if (method == "fbgemm_fp8") return MoeScales::Channel;
  if (method != "fp8") return std::nullopt;
  const json block = quantization.find("weight_block_size");
  return scales_named(block.is_null() ? "tensor" : "block", block);
}

// Whether a module's name or pattern names the routed experts, or a block or a layer around them.
bool may_hold_experts(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return !std::isalnum(c) && c != '_'; }, ' ');
  std::vector<std::string_view> words = split(name, ' ');
  // What numbers the layers leaves no word: 3, [0-2], (0|1) or \d+.
  std::erase_if(words, [](std::string_view word) {
    return word.find_first_not_of("0123456789d") == std::string_view::npos;
  });
  if (words.empty()) return false;
  const std::string_view last = words.back();
  return last == "layers" || last == "mlp" || last == "block_sparse_moe" ||
         last == "feed_forward" || std::ranges::count(words, "experts") > 0;
}

std::string unquantized_experts_of(const Fields& quantization) {
  for (const std::string_view key : {"modules_to_not_convert", "ignored_layers", "ignore"}) {
    for (const json& name : quantization.find(key)) {
      if (!name.is_string()) quantization.refuse(fmt::format("an item of {}", key), name, "a name");
      if (may_hold_experts(name)) return json_excerpt(name);
    }
  }
  return {};
}

void read_quantization(const Fields& fields, const std::string& path, ModelConfig& model) {
  const json config = fields.find("quantization_config");
  if (!config.is_object()) return;
  const Fields quantization(config, path);
  const std::string method = quantization.word({"quant_method"});
  const std::string format = quantization.word({"fmt"});
  const std::optional<DType> codes = format.empty() ? DType::E4M3 : parse_dtype(format);
  if (codes && is_float8(*codes) && fields.word({"expert_dtype"}) != "fp4") {
    model.codes = *codes;
    model.fp8_scales = fp8_scales_of(quantization, path);
  }
  if (model.fp8_scales) model.unquantized_experts = unquantized_experts_of(quantization);
  if (model.fp8_scales || config.empty()) return;
  model.assumptions.push_back(
      fmt::format("the weights are quantised ({}) in a way that isobit doesn't read; the plan is "
                  "for dequantised ones",
                  method.empty() ? "with no quant_method" : method));
}

void read_dtype(const Fields& fields, ModelConfig& model) {
  const std::string name = fields.word({"dtype", "torch_dtype"});
  const std::string older = fields.word({"torch_dtype"});
  if (name.empty()) model.assumptions.emplace_back("the config gives no dtype, so it is bf16");
  const auto dtype = name.empty() ? DType::BF16 : parse_dtype(name);
  if (dtype != DType::BF16 && dtype != DType::F16 && dtype != DType::F32) {
    fields.refuse("its dtype", name, "bfloat16, float16 or float32");
  }
  if (!older.empty() && parse_dtype(older) != dtype) {
    fields.refuse("torch_dtype", older, "the same as dtype, " + name);
  }
  model.dtype = *dtype;
}

[[noreturn]] void refuse_without_experts(const Fields& fields, const std::string& path,
                                         const std::string& type) {
  constexpr std::string_view kLack =
      "it gives no num_local_experts, num_experts or n_routed_experts at its top or in text_config";
  if (type.empty()) {
    fail(ErrorKind::Argument, "{} has no model_type, so it isn't a model's config.json", path);
  }
  if (const std::string key = fields.other_expert_count(); !key.empty()) {
    fail(ErrorKind::Argument,
         "{} ({}) has {}, but {}; tune its layer by its sizes, as in `isobit tune moe --set E=8 "
         "--set S=2 ...`",
         path, type, key, kLack);
  }
  fail(ErrorKind::Argument,
       "{} is a dense model ({}): {}. --model plans mixture-of-experts layers; tune other kernels "
       "by name or in a workload",
       path, type, kLack);
}

}  // namespace

ModelConfig read_model_config(const std::string& path) {
  const std::string file = access((path + "/.").c_str(), F_OK) == 0 ? path + "/config.json" : path;
  const Fields fields(parse_json(read_text_file(file, kMaxFileBytes), file), file);
  ModelConfig model{.type = fields.word({"model_type"})};
  model.experts = fields.size({"num_local_experts", "num_experts", "n_routed_experts"}).value_or(0);
  if (model.experts == 0) refuse_without_experts(fields, file, model.type);
  const unsigned traits = traits_of(fields, model);
  model.top_k = fields.required_size({"num_experts_per_tok", "experts_per_token"});
  if (model.top_k > model.experts) {
    fields.refuse("num_experts_per_tok", model.top_k, fmt::format("at most {}", model.experts));
  }
  model.hidden = fields.required_size({"hidden_size"});
  model.intermediate = fields.required_size(
      {fields.size({"moe_intermediate_size"}) ? "moe_intermediate_size" : "intermediate_size"});
  const int64_t shared_experts =
      fields.size({"n_shared_experts"}).value_or((traits & kSharedExpertLikeOthers) != 0);
  model.shared_intermediate = fields.size({"shared_expert_intermediate_size"})
                                  .value_or(shared_experts * model.intermediate);
  model.gates_shared_expert = (traits & kGatedSharedExpert) && model.shared_intermediate > 0;
  model.has_paddable_experts =
      fields.size({"moe_intermediate_size"}) && !fields.size({"shared_expert_intermediate_size"});
  if (fields.find("qk_nope_head_dim").is_null()) {
    model.fixed_heads = json_integer(fields.find("num_attention_heads")).value_or(0);
  }
  model.router = router_of(fields, traits);
  model.activation = activation_of(fields, traits);
  model.weight_on_input = traits & kWeightOnInput;
  model.has_expert_biases = traits & kGptOssExperts;
  read_dtype(fields, model);
  read_quantization(fields, file, model);
  return model;
}

}  // namespace isobit::tuner
