// From a config's file or text to the whole description.

#include "isobit/model.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "models/layer.h"
#include "models/section.h"
#include "models/table.h"
#include "models/weight_format.h"
#include "support/error.h"
#include "support/files.h"
#include "support/ieee_arithmetic.h"
#include "support/json.h"

namespace isobit {
namespace {

using models::Section;
using models::Value;
using nlohmann::json;

constexpr int64_t kMaxFileBytes = 16 << 20;
constexpr size_t kMaxDifferentLayers = 256;
constexpr std::string_view kText = "the config";

template <typename T>
void add_once(std::vector<T>& items, T item) {
  if (std::ranges::count(items, item) == 0) items.push_back(std::move(item));
}

Value whole(const json& document, std::string_view origin) {
  const Value config{&document, "the file", origin};
  if (!document.is_object()) config.refuse("an object");
  return config;
}

[[noreturn]] void refuse_unknown(const Value& value) {
  fail(ErrorKind::Argument,
       "{}: {} is {}, which isobit doesn't know and which could change the layer; if it doesn't, "
       "plan from a copy of the config without it",
       value.origin, value.key, json_excerpt(*value.json));
}

void check_keys(const Section& section, Model& model) {
  std::vector<std::string_view> off;
  for (const Value& value : section.unknown_keys()) {
    const bool is_off = *value.json == false || *value.json == 0 || value.json->empty();
    if (!is_off || models::is_on_by_default(value.key)) refuse_unknown(value);
    off.push_back(value.key);
  }
  if (off.empty()) return;
  add_once(model.notes, fmt::format("these unknown keys were taken to be off: {:.300}",
                                    fmt::format("{}", fmt::join(off, ", "))));
}

void read_layers(const Section& section, Model& model) {
  if (const Value reason = section["refused"]) {
    fail(ErrorKind::Argument, "{}: isobit doesn't run the experts of {}, as {}", section.origin(),
         section.type(), reason.word());
  }
  check_keys(section, model);
  std::vector<std::string> notes;
  if (!section.has_family()) {
    notes.push_back(
        fmt::format("the model type '{}' is unknown, so its keys were taken at their word: where "
                    "they are silent, softmax routing, renormalised, and SwiGLU experts with no "
                    "bias",
                    section.type()));
  }
  for (const Section& fields : section.layers()) {
    add_once(model.layers, models::layer_of(fields, notes));
    if (model.layers.size() > kMaxDifferentLayers) {
      fail(ErrorKind::Argument, "{} describes more than the limit of {} different layers",
           section.origin(), kMaxDifferentLayers);
    }
  }
  for (std::string& note : notes) add_once(model.notes, std::move(note));
}

void read_dtype(const Section& section, Model& model) {
  const Value older = section.key("torch_dtype");
  const Value name = section.key("dtype") ? section.key("dtype") : older;
  if (!name) model.notes.emplace_back("the config gives no dtype, so it is bf16");
  const auto dtype = name ? parse_dtype(name.word()) : DType::BF16;
  if (dtype != DType::BF16 && dtype != DType::F16 && dtype != DType::F32) {
    name.refuse("bfloat16, float16 or float32");
  }
  if (older && parse_dtype(older.word()) != dtype) {
    older.refuse("the same as dtype, " + name.word());
  }
  model.dtype = *dtype;
}

[[noreturn]] void refuse_without_experts(const Value& config) {
  const Value decoder = config["text_config"];
  const Section section(decoder ? std::vector{decoder, config} : std::vector{config}, 1);
  if (section.type().empty()) {
    fail(ErrorKind::Argument, "{} has no model_type, so it isn't a model's config.json",
         config.origin);
  }
  for (const Value& value : section.unknown_keys()) {
    if (value.key.ends_with("experts") && json_integer(*value.json) > 1) refuse_unknown(value);
  }
  fail(ErrorKind::Argument,
       "{} is a dense model ({}): it counts no experts. --model plans mixture-of-experts layers; "
       "tune other kernels by name or in a workload",
       config.origin, section.type());
}

Value quantization_in(const auto& key) {
  const Value newer = key("quantization_config");
  return newer ? newer : key("compression_config");
}

Model model_of(const Value& config, const Value& modelopt) {
  const std::vector<Section> sections = models::sections_of(config);
  if (sections.empty()) refuse_without_experts(config);
  const Section& first = sections.front();
  Model model{.type = first.type()};
  for (const Section& section : sections) read_layers(section, model);
  read_dtype(first, model);
  const Value own = quantization_in([&](const char* name) { return first.key(name); });
  model.weights = models::weight_format_of(own ? own : modelopt, first.key("expert_dtype"));
  return model;
}

json read_json(const std::string& path) {
  return parse_json(read_text_file(path, kMaxFileBytes), path);
}

}  // namespace

Model read_model(const std::string& path) {
  const IeeeArithmetic ieee;
  const std::string file = access((path + "/.").c_str(), F_OK) == 0 ? path + "/config.json" : path;
  const json config = read_json(file);
  // "config.json" has "hf_quant_config.json" beside it, and "NAME_config.json" likewise.
  constexpr std::string_view kName = "config.json";
  const std::string beside =
      file.ends_with(kName) ? file.substr(0, file.size() - kName.size()) + "hf_quant_config.json"
                            : "";
  const json modelopt = access(beside.c_str(), F_OK) == 0 ? read_json(beside) : json::object();
  return model_of(whole(config, file), whole(modelopt, beside)["quantization"]);
}

Model parse_model(std::string_view config) {
  const IeeeArithmetic ieee;
  const json document = parse_json(config, kText);
  return model_of(whole(document, kText), {});
}

WeightFormat parse_weight_format(std::string_view config) {
  const json document = parse_json(config, kText);
  const Value top = whole(document, kText);
  const auto key = [&](const char* name) {
    return top[name] ? top[name] : top["text_config"][name];
  };
  return models::weight_format_of(quantization_in(key), key("expert_dtype"));
}

std::vector<ExpertForm> parse_expert_forms(std::string_view config) {
  const IeeeArithmetic ieee;
  const json document = parse_json(config, kText);
  std::vector<Section> sections = models::sections_of(whole(document, kText));
  if (sections.empty()) sections.emplace_back(std::vector{whole(document, kText)}, 1);
  std::vector<ExpertForm> forms;
  for (const Section& section : sections) {
    for (const Section& fields : section.layers()) add_once(forms, models::form_of(fields));
  }
  return forms;
}

}  // namespace isobit
