#include "models/weight_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "support/float8.h"
#include "support/json.h"
#include "support/text.h"

namespace isobit::models {
namespace {

using nlohmann::json;

WeightFormat fp8_scaled_by(std::string_view strategy, const Value& block) {
  const bool is_128_square = block && block.json->is_array() && block.json->size() == 2 &&
                             json_integer(block.json->front()) == 128 &&
                             json_integer(block.json->back()) == 128;
  if (strategy == "block" && is_128_square) return {"fp8", MoeScales::Block};
  if (strategy == "channel") return {"fp8", MoeScales::Channel};
  if (strategy == "tensor") return {"fp8", MoeScales::Tensor};
  return {"fp8"};
}

// Groups of layers may each have a format. Which of them holds the experts isn't known here.
WeightFormat compressed_tensors_format(const Value& groups) {
  if (!groups || !groups.json->is_object() || groups.json->size() != 1) {
    return {"compressed-tensors"};
  }
  const Value weights = groups[groups.json->begin().key()]["weights"];
  const bool is_float = weights["type"].word() == "float";
  const auto bits = weights["num_bits"].size();
  if (is_float && bits == 8) {
    return fp8_scaled_by(weights["strategy"].word(), weights["block_structure"]);
  }
  if (bits != 4) return {"compressed-tensors"};
  return {!is_float ? "int4" : weights["group_size"].size() == 16 ? "nvfp4" : "mxfp4"};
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

WeightFormat modelopt_format(const Value& quantization) {
  std::string algorithm = quantization["quant_algo"].word();
  if (const Value layers = quantization["quantized_layers"]; layers && layers.json->is_object()) {
    for (auto layer = layers.json->begin(); layer != layers.json->end(); ++layer) {
      if (may_hold_experts(layer.key())) algorithm = layers[layer.key()]["quant_algo"].word();
    }
  }
  if (algorithm == "fp8") return {"fp8", MoeScales::Tensor};
  if (algorithm == "fp8_per_channel_per_token") return {"fp8", MoeScales::Channel};
  if (algorithm.ends_with("nvfp4")) return {"nvfp4"};
  return {algorithm.empty() ? "modelopt" : algorithm};
}

WeightFormat format_by_method(const Value& quantization, const Value& expert_dtype) {
  if (quantization["quant_algo"]) return modelopt_format(quantization);
  if (expert_dtype.word() == "fp4" || quantization["expert_dtype"].word() == "fp4") {
    return {"mxfp4"};
  }
  const std::string method = quantization["quant_method"].word();
  if (method == "compressed-tensors") {
    return compressed_tensors_format(quantization["config_groups"]);
  }
  if (method == "fbgemm_fp8") return {"fp8", MoeScales::Channel};
  if (method == "fp8") {
    const Value block = quantization["weight_block_size"];
    return fp8_scaled_by(block ? "block" : "tensor", block);
  }
  if ((method == "gptq" || method == "awq") && quantization["bits"].size() == 4) return {"int4"};
  return {method.empty() ? "with no quant_method" : method};
}

std::string experts_left_out(const Value& quantization) {
  for (const char* key :
       {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"}) {
    if (!quantization[key]) continue;
    for (const json& name : *quantization[key].json) {
      if (!name.is_string()) {
        Value{&name, fmt::format("an item of {}", key), quantization.origin}.refuse("a name");
      }
      if (may_hold_experts(name)) return json_excerpt(name);
    }
  }
  return {};
}

}  // namespace

WeightFormat weight_format_of(Value quantization, Value expert_dtype) {
  if (!quantization || !quantization.json->is_object() || quantization.json->empty()) return {};
  WeightFormat format = format_by_method(quantization, expert_dtype);
  if (!format.fp8_scales) return format;
  const std::string name = quantization["fmt"].word();
  const std::optional<DType> codes = name.empty() ? DType::E4M3 : parse_dtype(name);
  if (!codes || !is_float8(*codes)) return {name};
  format.codes = *codes;
  format.left_out = experts_left_out(quantization);
  return format;
}

}  // namespace isobit::models
