#include "isobit/moe.h"

#include <algorithm>
#include <array>
#include <bit>

#include "support/error.h"
#include "templates/templates.h"

namespace isobit {
namespace {

struct Activation {
  std::string_view name;
  std::string_view formula;
  std::string_view gate_row = "i";
  std::string_view up_row = "I + i";
};

constexpr std::array<Activation, 4> kActivations{{
    {"silu", "silu(gate[t, s, i]) * up[t, s, i]"},
    {"gelu", "gelu(gate[t, s, i]) * up[t, s, i]"},
    {"gelu_tanh", "gelu_tanh(gate[t, s, i]) * up[t, s, i]"},
    {"swigluoai", "swigluoai(gate[t, s, i], up[t, s, i])", "2*i", "2*i + 1"},
}};

void replace_once(std::string& text, std::string_view old, std::string_view replacement) {
  const size_t at = text.find(old);
  ISOBIT_ASSERT(at != std::string::npos && at == text.rfind(old));
  text.replace(at, old.size(), replacement);
}

}  // namespace

std::string moe_source(const MoeOptions& options) {
  if (options == MoeOptions{}) return std::string(*templates::kernel_source("moe"));
  const auto* activation = std::ranges::find(kActivations, options.activation, &Activation::name);
  if (activation == kActivations.end()) {
    fail(ErrorKind::Argument,
         "activation must be one of silu, gelu, gelu_tanh, swigluoai, not '{}'",
         options.activation);
  }
  const std::string_view expert = options.expert_map
                                      ? "(if 0 <= topk_ids[t, s] and topk_ids[t, s] < G then "
                                        "expert_map[topk_ids[t, s]] else -1)"
                                      : "topk_ids[t, s]";
  std::string extras = options.expert_map ? ", expert_map: index[G]" : "";
  if (options.w1_bias) extras += fmt::format(", w1_bias: {}[E, 2*I]", name_of(*options.w1_bias));
  if (options.w2_bias) extras += fmt::format(", w2_bias: {}[E, H]", name_of(*options.w2_bias));
  const std::string_view weight = "topk_weights[t, s] * ";
  const auto projection = [&](std::string_view row) {
    return fmt::format("{}dot(h: hidden_states[t, h], w1[{}, {}, h]){}",
                       options.weight_on_input ? weight : "", expert, row,
                       options.w1_bias ? fmt::format(" + w1_bias[{}, {}]", expert, row) : "");
  };
  return fmt::format(
      R"(kernel fused_experts<F>(hidden_states: F[dyn T, H], w1: F[E, 2*I, H], w2: F[E, H, I],
    topk_weights: {weights}[T, S], topk_ids: index[T, S]{extras}) -> (out: F[T, H]) {{
  let gate[t, s, i] = {gate}
  let up[t, s, i] = {up}
  let act[t, s, i] = F({formula})
  let part[t, s, h] = F({weight}(dot(i: act[t, s, i], w2[{expert}, h, i]){bias}))
  out[t, h] = F(sum(s where 0 <= {expert} and {expert} < E: part[t, s, h]))
}}
)",
      fmt::arg("weights", name_of(options.weights)), fmt::arg("extras", extras),
      fmt::arg("gate", projection(activation->gate_row)),
      fmt::arg("up", projection(activation->up_row)), fmt::arg("formula", activation->formula),
      fmt::arg("weight", options.weight_on_input ? "" : weight), fmt::arg("expert", expert),
      fmt::arg("bias", options.w2_bias ? fmt::format(" + w2_bias[{}, h]", expert) : ""));
}

std::string route_source(std::optional<DType> bias, float scale) {
  std::string text(*templates::kernel_source("route"));
  replace_once(text, ", scale: f32[]", "");
  replace_once(text, "* scale", fmt::format("* from_bits({})", std::bit_cast<uint32_t>(scale)));
  replace_once(text, ", bias: f32[E]", bias ? fmt::format(", bias: {}[E]", name_of(*bias)) : "");
  if (!bias) replace_once(text, " + bias[e]", "");
  return text;
}

}  // namespace isobit
