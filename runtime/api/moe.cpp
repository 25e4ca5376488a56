#include "isobit/moe.h"

#include <array>

#include "language/unparse.h"
#include "runtime/api/options.h"
#include "templates/templates.h"

namespace isobit {
namespace {

OptionValue tensor_of(std::optional<DType> dtype) {
  return dtype ? OptionValue(std::string(name_of(*dtype))) : false;
}

// The fields, under the names that fused_experts.kern has for them.
Options options_of(const MoeOptions& options) {
  constexpr std::array kScales{"block", "channel", "tensor"};
  const OptionValue scale =
      tensor_of(options.codes ? std::optional(options.scale_dtype) : std::nullopt);
  return {{"activation", options.activation},
          {"weight_on_input", options.weight_on_input},
          {"topk_weights", tensor_of(options.weights)},
          {"codes", options.codes ? tensor_of(options.codes) : "F"},
          {"scales", kScales.at(static_cast<size_t>(options.scales))},
          {"w1_scale", scale},
          {"w2_scale", scale},
          {"expert_map", options.expert_map},
          {"w1_bias", tensor_of(options.w1_bias)},
          {"w2_bias", tensor_of(options.w2_bias)}};
}

std::string expanded(const Options& options) {
  const std::string variant = with_options(*templates::kernel_source("fused_experts"), options);
  return language::unparse(language::parse({"fused_experts.kern", variant}).front());
}

}  // namespace

std::string moe_source(const MoeOptions& options) {
  MoeOptions fields = options;
  fields.more.clear();
  const char* shipped = fields == MoeOptions{}                       ? "moe"
                        : fields == MoeOptions{.codes = DType::E4M3} ? "moe_fp8"
                                                                     : nullptr;
  const Options usual = options_of(fields);
  const Options all = runtime::joined(usual, options.more);
  // The tuning tables know those two by their own names for the tensors.
  if (shipped != nullptr && (all == usual || expanded(all) == expanded(usual))) {
    return std::string(*templates::kernel_source(shipped));
  }
  return expanded(all);
}

}  // namespace isobit
