#include "isobit/moe.h"

#include <fmt/format.h>

#include "support/error.h"
#include "support/float8.h"
#include "support/text.h"
#include "templates/templates.h"

namespace isobit {
namespace {

// How many it replaced.
int replace_all(std::string& text, std::string_view old, std::string_view replacement) {
  int count = 0;
  for (size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += replacement.size()) {
    text.replace(at, old.size(), replacement);
    ++count;
  }
  return count;
}

// A shipped activation, restated on the results of the layer's first product.
struct Activation {
  std::string functions;
  std::string formula;
  std::string_view gate_row;
  std::string_view up_row;
};

Activation activation_named(std::string_view name) {
  const auto source = templates::activation_source(name);
  if (!source) {
    fail(ErrorKind::Argument, "activation must be one of {}, not '{}'",
         fmt::join(templates::activation_names(), ", "), name);
  }
  std::string functions;
  for (const std::string_view line : split(source->substr(0, source->find("\nkernel ")), '\n')) {
    if (!line.starts_with('#')) functions.append(line).append("\n");
  }
  constexpr std::string_view kStore = "y[t, d] =";
  ISOBIT_ASSERT(source->find(kStore) != std::string_view::npos);
  const size_t start = source->find(kStore) + kStore.size();
  std::string formula(trim(source->substr(start, source->rfind('}') - start)));
  const bool is_interleaved = replace_all(formula, "x[t, 2*d]", "gate[t, s, i]") > 0;
  if (!is_interleaved) replace_all(formula, "x[t, d]", "gate[t, s, i]");
  replace_all(formula, is_interleaved ? "x[t, 2*d + 1]" : "x[t, D + d]", "up[t, s, i]");
  return {functions, formula, is_interleaved ? "2*i" : "i", is_interleaved ? "2*i + 1" : "I + i"};
}

// One of the layer's two matrix products.
struct Product {
  std::string_view input;
  std::string_view row;  // The indices of the input's row.
  std::string_view weights;
  std::string_view outputs;  // The sizes of the weights' second and third axes.
  std::string_view depth;
  std::string_view k;
};

constexpr Product kFirst{"hidden_states", "t", "w1", "2*I", "H", "h"};
constexpr Product kSecond{"act", "t, s", "w2", "H", "I", "i"};

std::string scale_parameter(const Product& product, const MoeOptions& options) {
  const MoeScales scales = options.scales;
  const std::string axes =
      scales == MoeScales::Block
          ? fmt::format(", ({} + 127) / 128, ({} + 127) / 128", product.outputs, product.depth)
      : scales == MoeScales::Channel ? fmt::format(", {}", product.outputs)
                                     : "";
  return fmt::format(", {}_scale: {}[E{}]", product.weights, name_of(options.scale_dtype), axes);
}

// The lets that give the product's input its scales and codes.
std::string quantisation(const Product& product, std::optional<DType> codes) {
  if (!codes) return "";
  return fmt::format(
      R"(  let {0}_scale[{1}, b] =
    max(max(k < 128 where 128*b + k < {2}: abs({0}[{1}, 128*b + k])), 1e-10) * (1.0 / {5:.1f})
  let {0}_code[{1}, {3}] = {4}({0}[{1}, {3}] * (1.0 / {0}_scale[{1}, {3} / 128]))
)",
      product.input, product.row, product.depth, product.k, name_of(*codes),
      format_of(*codes).greatest);
}

std::string multiply(const Product& product, const MoeOptions& options, std::string_view expert,
                     std::string_view output) {
  if (!options.codes) {
    return fmt::format("dot({0}: {1}[{2}, {0}], {3}[{4}, {5}, {0}])", product.k, product.input,
                       product.row, product.weights, expert, output);
  }
  const std::string place = options.scales == MoeScales::Block
                                ? fmt::format(", ({}) / 128, b", output)
                            : options.scales == MoeScales::Channel ? fmt::format(", {}", output)
                                                                   : "";
  return fmt::format(R"(fold(b < ({0} + 127) / 128:
    dot(k < 128 where 128*b + k < {0}: {1}_code[{2}, 128*b + k], {3}[{4}, {5}, 128*b + k]),
    {1}_scale[{2}, b] * {3}_scale[{4}{6}]))",
                     product.depth, product.input, product.row, product.weights, expert, output,
                     place);
}

std::string extra_parameters(const MoeOptions& options) {
  std::string extras;
  if (options.codes) {
    extras = scale_parameter(kFirst, options) + scale_parameter(kSecond, options);
  }
  if (options.expert_map) extras += ", expert_map: index[G]";
  if (options.w1_bias) extras += fmt::format(", w1_bias: {}[E, 2*I]", name_of(*options.w1_bias));
  if (options.w2_bias) extras += fmt::format(", w2_bias: {}[E, H]", name_of(*options.w2_bias));
  return extras;
}

}  // namespace

std::string moe_source(const MoeOptions& options) {
  if (options == MoeOptions{}) return std::string(*templates::kernel_source("moe"));
  if (options == MoeOptions{.codes = DType::E4M3}) {
    return std::string(*templates::kernel_source("moe_fp8"));
  }
  const Activation activation = activation_named(options.activation);
  if (options.codes && !is_float8(*options.codes)) {
    fail(ErrorKind::Argument, "scaled weights must be e4m3 or e4m3fnuz, not {}",
         name_of(*options.codes));
  }
  const std::string_view expert = options.expert_map
                                      ? "(if 0 <= topk_ids[t, s] and topk_ids[t, s] < G then "
                                        "expert_map[topk_ids[t, s]] else -1)"
                                      : "topk_ids[t, s]";
  const std::string_view weight = "topk_weights[t, s] * ";
  const auto projection = [&](std::string_view row) {
    return fmt::format("{}{}{}", options.weight_on_input ? weight : "",
                       multiply(kFirst, options, expert, row),
                       options.w1_bias ? fmt::format(" + w1_bias[{}, {}]", expert, row) : "");
  };
  return fmt::format(
      R"({functions}kernel fused_experts<F>(
    hidden_states: F[dyn T, H], w1: {W}[E, 2*I, H], w2: {W}[E, H, I],
    topk_weights: {weights}[T, S], topk_ids: index[T, S]{extras}) -> (out: F[T, H]) {{
{quantise_input}  let gate[t, s, i] = {gate}
  let up[t, s, i] = {up}
  let act[t, s, i] = {formula}
{quantise_act}  let part[t, s, h] = F({weight}({down}{bias}))
  out[t, h] = F(sum(s where 0 <= {expert} and {expert} < E: part[t, s, h]))
}}
)",
      fmt::arg("functions", activation.functions),
      fmt::arg("W", options.codes ? name_of(*options.codes) : "F"),
      fmt::arg("weights", name_of(options.weights)), fmt::arg("extras", extra_parameters(options)),
      fmt::arg("quantise_input", quantisation(kFirst, options.codes)),
      fmt::arg("gate", projection(activation.gate_row)),
      fmt::arg("up", projection(activation.up_row)), fmt::arg("formula", activation.formula),
      fmt::arg("quantise_act", quantisation(kSecond, options.codes)),
      fmt::arg("weight", options.weight_on_input ? "" : weight),
      fmt::arg("down", multiply(kSecond, options, expert, "h")), fmt::arg("expert", expert),
      fmt::arg("bias", options.w2_bias ? fmt::format(" + w2_bias[{}, h]", expert) : ""));
}

}  // namespace isobit
