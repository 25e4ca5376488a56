// From a model's config to the cases that serving it needs.

#include <algorithm>
#include <set>

#include "isobit/constants.h"
#include "isobit/moe.h"
#include "isobit/tuning.h"
#include "support/error.h"
#include "tuner/model_config.h"

namespace isobit {
namespace {

using tuner::ModelConfig;

constexpr int64_t kMostTokens = 16384;
constexpr int64_t kScaleBlock = 128;

// A kernel with all its bindings but the token count.
struct Part {
  Kernel kernel;
  Bindings bindings;
};

int64_t tensor_shard(const ModelConfig& model, int64_t size, std::string_view what, int64_t ways) {
  if (size % ways == 0) return size / ways;
  const std::string remedy =
      model.has_paddable_experts && model.fixed_heads % ways == 0
          ? fmt::format("`isobit pad MODEL_DIR --tp {} -o OUT_DIR` pads the checkpoint", ways)
          : "choose a size that does, or divide the experts with --ep";
  fail(ErrorKind::Argument, "{} is {}, which --tp {} doesn't divide; {}", what, size, ways, remedy);
}

Part experts_part(const ModelConfig& model, const ModelOptions& options, DType dtype,
                  std::optional<DType> codes) {
  if (model.experts % options.expert_parallel != 0) {
    fail(ErrorKind::Argument, "the model has {} experts, which --ep {} doesn't divide",
         model.experts, options.expert_parallel);
  }
  const auto bias = model.has_expert_biases ? std::optional(dtype) : std::nullopt;
  const MoeOptions variant{.activation = model.activation,
                           .weight_on_input = model.weight_on_input,
                           .codes = codes,
                           .scales = codes ? *model.fp8_scales : MoeScales::Block,
                           .expert_map = options.expert_parallel > 1,
                           .w1_bias = bias,
                           .w2_bias = bias};
  Bindings bindings{{{"E", model.experts / options.expert_parallel},
                     {"S", model.top_k},
                     {"H", model.hidden},
                     {"I", tensor_shard(model, model.intermediate, "the experts' width",
                                        options.tensor_parallel)}},
                    {{"F", dtype}}};
  if (variant.expert_map) bindings.sizes["G"] = model.experts;
  return {Kernel::from_source(moe_source(variant)), bindings};
}

// Routers with a bias work in f32.
Part router_part(const ModelConfig& model, DType dtype) {
  const ModelConfig::Router& router = model.router;
  std::string source = with_constant(Kernel::load("route").source(), "scale", router.scale);
  decltype(Bindings::dtypes) dtypes{{"F", DType::F32}, {"B", DType::F32}};
  if (!router.has_bias) {
    source = with_constant(source, "bias", 0);
    dtypes = {{"F", dtype}};
  }
  return {Kernel::from_source(source),
          {{{"E", model.experts},
            {"K", model.top_k},
            {"SIGMOID", router.is_sigmoid},
            {"BIASED", router.has_bias},
            {"RENORMALIZE", router.renormalizes},
            {"G", router.groups},
            {"TOP_G", router.top_groups}},
           dtypes}};
}

// What is tuned for one dtype of the model.
struct Sweep {
  std::set<int64_t> tokens;
  std::set<DType> codes;  // Of FP8 experts.
};

std::vector<Part> parts_of(const ModelConfig& model, const ModelOptions& options, DType dtype,
                           const Sweep& sweep) {
  std::vector<Part> parts;
  parts.reserve(sweep.codes.size());
  for (const DType codes : sweep.codes) parts.push_back(experts_part(model, options, dtype, codes));
  if (!model.fp8_scales || !model.unquantized_experts.empty()) {
    parts.push_back(experts_part(model, options, dtype, std::nullopt));
  }
  parts.push_back(router_part(model, dtype));
  if (model.shared_intermediate > 0) {
    const int64_t width = tensor_shard(model, model.shared_intermediate,
                                       "the shared expert's width", options.tensor_parallel);
    parts.push_back(
        {Kernel::load(model.activation + "_and_mul"), {{{"D", width}}, {{"F", dtype}}}});
  }
  if (model.gates_shared_expert) {
    parts.push_back(
        {Kernel::load("fused_gate_sigmoid_mul_add"), {{{"H", model.hidden}}, {{"F", dtype}}}});
  }
  return parts;
}

std::map<DType, Sweep> sweeps_of(const ModelConfig& model, const ModelOptions& options) {
  const Signature choices{.name = "a model",
                          .text =
                              "set by its config, but for the token count T, the dtype F and the "
                              "dtype W of FP8 experts",
                          .type_parameters = {"F", "W"},
                          .dyn_sizes = {"T"}};
  std::map<DType, Sweep> sweeps;
  for (Bindings& bindings : expand_settings(choices, options.settings)) {
    if (bindings.dtypes.contains("W") && !model.fp8_scales) {
      fail(ErrorKind::Argument, "W is the dtype of FP8 experts, and this model has none");
    }
    bindings.dtypes.insert({{"F", model.dtype}, {"W", model.codes}});
    Sweep& sweep = sweeps[bindings.dtypes.at("F")];
    if (model.fp8_scales) sweep.codes.insert(bindings.dtypes.at("W"));
    if (bindings.sizes.contains("T")) {
      sweep.tokens.insert(bindings.sizes.at("T"));
      continue;
    }
    for (int64_t count = 1; count <= kMostTokens; count *= 2) sweep.tokens.insert(count);
  }
  return sweeps;
}

std::string_view scaled_by(MoeScales scales) {
  if (scales == MoeScales::Block) return "blocks";
  return scales == MoeScales::Channel ? "channels" : "tensors";
}

std::string summary_of(const ModelConfig& model, const std::map<DType, Sweep>& sweeps) {
  std::string dtypes;
  for (const auto& [dtype, sweep] : sweeps)
    dtypes.append(dtypes.empty() ? "" : " and ").append(name_of(dtype));
  return fmt::format(
      "{}: {} of {} experts, hidden size {}, width {}, {}{}, {} routing{}", model.type, model.top_k,
      model.experts, model.hidden, model.intermediate, dtypes,
      model.fp8_scales ? fmt::format(" with FP8 experts scaled by {}", scaled_by(*model.fp8_scales))
                       : "",
      model.router.is_sigmoid ? "sigmoid" : "softmax",
      model.shared_intermediate > 0 ? fmt::format(", shared width {}", model.shared_intermediate)
                                    : "");
}

}  // namespace

ModelPlan plan_model(const std::string& path, const ModelOptions& options) {
  if (std::min(options.tensor_parallel, options.expert_parallel) < 1) {
    fail(ErrorKind::Argument, "a parallel size must be 1 or more");
  }
  const ModelConfig model = tuner::read_model_config(path);
  const std::map<DType, Sweep> sweeps = sweeps_of(model, options);
  ModelPlan plan{summary_of(model, sweeps), model.assumptions};
  const int64_t width = model.intermediate / options.tensor_parallel;
  if (model.fp8_scales == MoeScales::Block && width % kScaleBlock != 0) {
    plan.notes.push_back(fmt::format(
        "an expert's width on one GPU is {}, which cuts the checkpoint's blocks of {}; "
        "such weights must be padded or quantised again, or the experts divided with --ep",
        width, kScaleBlock));
  }
  if (!model.unquantized_experts.empty()) {
    plan.notes.push_back(
        fmt::format("the quantisation leaves out {}, so the plan has experts that aren't FP8 too",
                    model.unquantized_experts));
  }
  for (const auto& [dtype, sweep] : sweeps) {
    for (Part& part : parts_of(model, options, dtype, sweep)) {
      for (const int64_t count : sweep.tokens) {
        part.bindings.sizes["T"] = count;
        plan.workload.push_back({part.kernel, part.bindings});
      }
    }
  }
  return plan;
}

}  // namespace isobit
