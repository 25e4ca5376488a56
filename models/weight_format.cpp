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

WeightFormat mxfp4_format() { return {.name = "mxfp4", .packed_from = "mxfp4", .group = 32}; }
WeightFormat nvfp4_format() { return {.name = "nvfp4", .packed_from = "nvfp4", .group = 16}; }

// A group of -1 is a whole row.
WeightFormat int4_format(std::string packed_from, const Value& group, bool has_zeros) {
  const bool is_whole_row = !group || json_integer(*group.json) == -1;
  return {.name = "int4",
          .packed_from = std::move(packed_from),
          .group = is_whole_row ? 0 : *group.size(),
          .has_zeros = has_zeros};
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

// Groups of layers may each have a format. Of several, one must name the experts.
Value group_of_experts(const Value& groups) {
  if (!groups || !groups.json->is_object()) return {};
  std::vector<Value> found;
  for (auto item = groups.json->begin(); item != groups.json->end(); ++item) {
    const Value targets = groups[item.key()]["targets"];
    const auto names_experts = [](const json& name) {
      return name.is_string() && may_hold_experts(name);
    };
    if (groups.json->size() == 1 ||
        (targets && std::any_of(targets.json->begin(), targets.json->end(), names_experts))) {
      found.push_back(groups[item.key()]);
    }
  }
  return found.size() == 1 ? found.front() : Value{};
}

WeightFormat compressed_tensors_format(const Value& groups) {
  const Value weights = group_of_experts(groups)["weights"];
  const bool is_float = weights["type"].word() == "float";
  const auto bits = weights["num_bits"].size();
  if (is_float && bits == 8) {
    return fp8_scaled_by(weights["strategy"].word(), weights["block_structure"]);
  }
  const Value group = weights["group_size"];
  if (bits == 4 && is_float && group.size() == 16) return nvfp4_format();
  if (bits == 4 && is_float && group.size() == 32) return mxfp4_format();
  if (bits != 4 || is_float || (!group && weights["strategy"].word() != "channel")) {
    return {"compressed-tensors"};
  }
  // The other orders only guide the quantiser, and leave the groups in place.
  const Value order = weights["actorder"];
  if (order && (*order.json == true || *order.json == "group" || *order.json == "dynamic")) {
    return {"int4 with actorder"};
  }
  return int4_format("int4", group, weights["symmetric"] && !weights["symmetric"].flag());
}

// GPTQ's `dynamic` maps patterns to settings of their own. One that starts with "-:" is left out.
std::string dynamic_experts(const Value& quantization, bool is_left_out) {
  const Value rules = quantization["dynamic"];
  if (!rules || !rules.json->is_object()) return {};
  for (auto rule = rules.json->begin(); rule != rules.json->end(); ++rule) {
    const bool applies =
        rule.key().starts_with("-:") ? is_left_out : !is_left_out && !rule->empty();
    if (applies && may_hold_experts(rule.key())) return json_excerpt(rule.key());
  }
  return {};
}

WeightFormat gptq_format(const Value& quantization) {
  if (!dynamic_experts(quantization, false).empty()) return {"gptq with dynamic"};
  const Value older = quantization["checkpoint_format"];
  const std::string layout = (older ? older : quantization["format"]).word();
  if (!layout.empty() && layout != "gptq" && layout != "gptq_v2") return {"gptq as " + layout};
  WeightFormat format = int4_format(layout.empty() ? "gptq" : layout, quantization["group_size"],
                                    quantization["sym"] && !quantization["sym"].flag());
  if (format.group != 0 && quantization["desc_act"].flag()) return {"gptq with desc_act"};
  return format;
}

WeightFormat awq_format(const Value& quantization) {
  const std::string layout = quantization["version"].word();
  if (!layout.empty() && layout != "gemm") return {"awq as " + layout};
  return int4_format("awq", quantization["group_size"], true);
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
  if (algorithm.ends_with("nvfp4")) return nvfp4_format();
  return {algorithm.empty() ? "modelopt" : algorithm};
}

WeightFormat format_by_method(const Value& quantization, const Value& expert_dtype) {
  if (quantization["quant_algo"]) return modelopt_format(quantization);
  if (expert_dtype.word() == "fp4" || quantization["expert_dtype"].word() == "fp4") {
    return mxfp4_format();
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
  if (method == "mxfp4") return mxfp4_format();
  if (method == "gptq" && quantization["bits"].size() == 4) return gptq_format(quantization);
  if (method == "awq" && quantization["bits"].size() == 4) return awq_format(quantization);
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
  return dynamic_experts(quantization, true);
}

}  // namespace

WeightFormat weight_format_of(Value quantization, Value expert_dtype) {
  if (!quantization || !quantization.json->is_object() || quantization.json->empty()) return {};
  WeightFormat format = format_by_method(quantization, expert_dtype);
  if (!format.packed_from.empty()) format.left_out = experts_left_out(quantization);
  if (!format.fp8_scales) return format;
  const std::string name = quantization["fmt"].word();
  const std::optional<DType> codes = name.empty() ? DType::E4M3 : parse_dtype(name);
  if (!codes || !is_float8(*codes)) return {name};
  format.codes = *codes;
  format.left_out = experts_left_out(quantization);
  return format;
}

}  // namespace isobit::models
