#include "models/layer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace isobit::models {
namespace {

constexpr std::array kActivations{"silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "situ"};
constexpr std::array kScorings{"softmax", "sigmoid", "sqrtsoftplus", "sparsemixer"};
// The first lets every expert compete, whatever the groups. The last has a bias.
constexpr std::array kMethods{"greedy", "group_limited_greedy", "noaux_tc"};

constexpr float kOaiLimit = 7;
constexpr float kOaiAlpha = 1.702F;

template <size_t N>
std::string one_of(const std::array<const char*, N>& names, std::string word, const Value& value) {
  if (std::ranges::count(names, word) == 0) {
    value.refuse(fmt::format("one of {}", fmt::join(names, ", ")));
  }
  return word;
}

std::string activation_of(Value value) {
  if (const Value name = value["name"]) value.json = name.json;
  std::string name = value.word();
  if (name == "swish") name = "silu";
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") name = "gelu_tanh";
  return one_of(kActivations, name, value);
}

// Configs write 0 for a limit that they don't have.
std::optional<float> unless_zero(const Value& value) {
  const std::optional<float> number = value.factor();
  return number == 0.0F ? std::nullopt : number;
}

ExpertForm form_with_limit(const Section& fields, const Value& limit) {
  ExpertForm form{.activation = activation_of(fields["activation"]),
                  .gated = fields["gated"].flag(),
                  .limit = unless_zero(limit),
                  .alpha = unless_zero(fields["alpha"]),
                  .gate_softcap = unless_zero(fields["gate_softcap"]),
                  .up_softcap = unless_zero(fields["up_softcap"])};
  const bool is_oai = form.activation == "swigluoai";
  // This is Kimi's name for SwiGLU with soft caps.
  const bool is_situ =
      form.activation == "situ" || (form.activation == "silu" && form.gate_softcap);
  form.interleaved = fields["interleaved"] ? fields["interleaved"].flag() : is_oai;
  form.limit_after_activation = form.limit && fields["limit_after_activation"].flag();
  const std::string unset = "unset, for the activation " + form.activation;
  if (form.alpha && !is_oai) fields["alpha"].refuse(unset);
  if (form.limit && (is_situ || !form.gated)) limit.refuse(unset);
  if (form.limit_after_activation && is_oai) fields["limit_after_activation"].refuse(unset);
  for (const char* cap : {"gate_softcap", "up_softcap"}) {
    if (unless_zero(fields[cap]).has_value() == is_situ) continue;
    fields[cap].refuse(is_situ ? "a positive number, as situ and mlp_gate_softcap need" : unset);
  }
  if (is_situ) form.activation = "silu";
  if (is_oai) {
    form.limit = form.limit.value_or(kOaiLimit);
    form.alpha = form.alpha.value_or(kOaiAlpha);
  }
  return form;
}

void read_groups(const Section& fields, int64_t top_k, ModelRouter& router) {
  const int64_t groups = fields["groups"].size().value_or(1);
  if (groups <= 1) return;
  const int64_t top_groups = fields.required_size("top_groups");
  if (router.choices % groups == 0 && top_groups <= groups &&
      top_k <= router.choices / groups * top_groups) {
    router.groups = groups;
    router.top_groups = top_groups;
  } else if (fields.given("groups")) {
    fields["groups"].refuse(fmt::format("a divisor of {} whose best {} groups hold {} experts",
                                        router.choices, top_groups, top_k));
  }
}

ModelRouter router_of(const Section& fields, const ModelLayer& layer) {
  const std::string method = fields["method"].word();
  ModelRouter router{.choices = layer.experts + fields["weightless_experts"].size().value_or(0),
                     .scoring = one_of(kScorings, fields["scoring"].word(), fields["scoring"]),
                     .renormalize = fields["renormalize"].flag() && !fields.nulls("renormalize"),
                     .has_bias = fields["bias"].flag() || method == kMethods.back(),
                     .scale = fields.nulls("scale") ? 1 : fields["scale"].factor().value_or(1)};
  if (router.scale == 0) fields["scale"].refuse("a positive number");
  if (router.scoring == "softmax" && fields["softmax_of_chosen"].flag()) router.renormalize = true;
  // The routers with a bias don't read the method.
  const bool reads_method = !router.has_bias && !method.empty();
  if (!reads_method || one_of(kMethods, method, fields["method"]) != kMethods.front()) {
    read_groups(fields, layer.top_k, router);
  }
  if (router.top_groups < router.groups && fields["groups_by_pairs"].flag()) {
    router.more["group_pairs"] = true;
  }
  if (fields["bias_on_logits"].flag()) router.more["bias_on_logits"] = true;
  if (const auto cap = unless_zero(fields["logit_softcap"])) router.more["logit_softcap"] = *cap;
  if (router.scoring == "sparsemixer") {
    router.more["jitter"] = fields["jitter"].factor().value_or(0);
  }
  return router;
}

std::optional<SharedExpert> shared_expert_of(const Section& fields, const ModelLayer& layer) {
  const std::optional<int64_t> count =
      fields.nulls("shared_experts") ? std::nullopt : fields["shared_experts"].size();
  const std::optional<int64_t> own = fields["shared_width"].size();
  const int64_t width = !own                                    ? layer.width * count.value_or(0)
                        : fields["shared_width_is_each"].flag() ? *own * count.value_or(1)
                                                                : *own;
  if (width == 0) return std::nullopt;
  const Value limit = fields["shared_limit"] ? fields["shared_limit"] : fields["limit"];
  // Only Qwen's models, which scale theirs, had this key at first.
  const bool is_like_qwen = !fields.has_family() && fields.key("shared_expert_intermediate_size");
  return SharedExpert{width, form_with_limit(fields, limit),
                      fields["scales_shared"].flag() || is_like_qwen};
}

}  // namespace

ExpertForm form_of(const Section& fields) {
  ExpertForm form = form_with_limit(fields, fields["limit"]);
  form.has_biases = fields["expert_biases"].flag();
  form.weight_on_input = fields["weight_on_input"].flag();
  form.normed = fields["normed"].flag();
  return form;
}

ModelLayer layer_of(const Section& fields, std::vector<std::string>& notes) {
  ModelLayer layer{.experts = fields.required_size("experts"),
                   .top_k = fields.required_size("top_k")};
  if (layer.top_k > layer.experts) fields["top_k"].refuse(fmt::format("at most {}", layer.experts));
  if (fields["other_biases"].flag()) fields["other_biases"].refuse("false");
  layer.hidden = fields.required_size("hidden");
  layer.channels = fields["latent"].size() > 0 ? fields.required_size("latent") : layer.hidden;
  layer.width = fields.required_size(fields["width"] ? "width" : "any_width");
  layer.form = form_of(fields);
  layer.router = router_of(fields, layer);
  layer.shared = shared_expert_of(fields, layer);

  const auto leave = [&](bool is_so, std::string_view part) {
    if (is_so) notes.push_back(fmt::format("{} stays with the framework", part));
  };
  leave(fields["latent"].size() > 0,
        fmt::format("the projection to and from the experts' {} channels", layer.channels));
  leave(layer.form.normed, "the norm after each expert, with the sum that follows it,");
  leave(layer.router->choices > layer.experts, "what an expert with no weights adds");
  leave(static_cast<bool>(fields["leaves"]), fields["leaves"].word());
  if (const std::string oddity = fields["own_router"].word(); !oddity.empty()) {
    notes.push_back("the router stays with the framework, as " + oddity);
    layer.router.reset();
  }
  return layer;
}

}  // namespace isobit::models

isobit::Options isobit::options_of(const ExpertForm& form) {
  Options options{{"gated", form.gated},
                  {"interleaved", form.interleaved},
                  {"limit_after_activation", form.limit_after_activation}};
  for (const auto& [name, value] : {std::pair{"limit", form.limit},
                                    {"alpha", form.alpha},
                                    {"gate_softcap", form.gate_softcap},
                                    {"up_softcap", form.up_softcap}}) {
    if (value) options[name] = *value;
  }
  return options;
}
