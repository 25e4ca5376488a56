// From a model's description to the cases that serving it needs.

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "isobit/model.h"
#include "isobit/moe.h"
#include "isobit/route.h"
#include "isobit/tuning.h"
#include "support/arithmetic.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"
#include "tuner/packed_plan.h"

namespace isobit {
namespace {

constexpr int64_t kMostTokens = 16384;
// An engine makes the logits of more tokens by itself.
constexpr int64_t kFewTokens = 4;
constexpr int64_t kScaleBlock = 128;
// Engines pad each GPU's share of MXFP4 experts to a multiple of this.
constexpr int64_t kMxfp4Shard = 64;

// A kernel with all its bindings but the token count.
struct Part {
  Kernel kernel;
  Bindings bindings;
  int64_t rows_per_token = 1;
  Workload packing;  // What packs its weights.
  int64_t most_tokens = INT64_MAX;
};

// What is tuned for one dtype of the model.
struct Sweep {
  std::set<int64_t> tokens;
  std::set<DType> codes;        // Of FP8 experts.
  std::set<bool> fuses_shared;  // Whether shared experts are slots among the routed ones.
  std::set<bool> packs;         // Whether the experts are packed.
  bool lists_packing = false;
};

int64_t tensor_shard(int64_t size, std::string_view what, int64_t ways) {
  if (size % ways == 0) return size / ways;
  fail(ErrorKind::Argument,
       "{0} is {1}, which --tp {2} doesn't divide; choose a size that does, divide the experts "
       "with --ep, or pad the checkpoint with `isobit pad MODEL --tp {2} -o OUT_DIR`",
       what, size, ways);
}

// Whether the shipped kernel NAME_and_mul is this activation.
bool is_shipped(const ExpertForm& form) {
  const ExpertForm oai{.activation = "swigluoai", .interleaved = true, .limit = 7, .alpha = 1.702F};
  return form == oai || (form == ExpertForm{form.activation} && form.activation != "relu2");
}

MoeOptions variant_of(const ExpertForm& form, DType dtype) {
  const auto bias = form.has_biases ? std::optional(dtype) : std::nullopt;
  return {.activation = form.activation,
          .weight_on_input = form.weight_on_input,
          .w1_bias = bias,
          .w2_bias = bias,
          .more = options_of(form)};
}

// How many more experts and slots the shared experts make.
int64_t shared_slots(const ModelLayer& layer) {
  if (!layer.shared) return 0;
  const SharedExpert& shared = *layer.shared;
  ExpertForm routed = layer.form;
  routed.weight_on_input = false;
  if (shared.width % layer.width != 0 || shared.form != routed || layer.channels != layer.hidden) {
    fail(ErrorKind::Argument,
         "FUSE_SHARED=1 needs shared experts of the routed ones' form and sizes, and this model's "
         "are {} by {}, beside {} by {}",
         shared.width, layer.hidden, layer.width, layer.channels);
  }
  return shared.width / layer.width;
}

int64_t expert_shard(const ModelLayer& layer, const WeightFormat& packed, int64_t ways) {
  const int64_t width = tensor_shard(layer.width, "the experts' width", ways);
  return packed.name == "mxfp4" && ways > 1 ? round_up(width, kMxfp4Shard) : width;
}

Part experts_part(const ModelLayer& layer, MoeOptions variant, const ModelOptions& options,
                  DType dtype, int64_t shared, const WeightFormat& packed = {}) {
  if (layer.experts % options.expert_parallel != 0) {
    fail(ErrorKind::Argument, "the model has {} experts, which --ep {} doesn't divide",
         layer.experts, options.expert_parallel);
  }
  variant.expert_map = options.expert_parallel > 1;
  // For a norm to see each expert's output, each slot is a row of its own.
  const bool is_normed = layer.form.normed;
  Bindings bindings{{{"E", layer.experts / options.expert_parallel + shared},
                     {"S", is_normed ? 1 : layer.top_k + shared},
                     {"H", layer.channels},
                     {"I", expert_shard(layer, packed, options.tensor_parallel)}},
                    {{"F", dtype}}};
  if (variant.expert_map) bindings.sizes["G"] = layer.experts + shared;
  tuner::PackedExperts experts;
  if (!packed.packed_from.empty())
    experts = tuner::packed_experts(packed, bindings, layer.form.gated);
  variant.more.merge(experts.options);
  return {Kernel::from_source(moe_source(variant)), bindings, is_normed ? layer.top_k : 1,
          std::move(experts.packing)};
}

// Routers with a bias work in f32.
Part router_part(const ModelLayer& layer, const ModelRouter& router, DType dtype, int64_t shared) {
  RouteOptions options{layer.top_k,   router.scoring,    router.renormalize, router.has_bias,
                       router.groups, router.top_groups, router.scale,       router.more};
  // A shared expert with a gate of its own gets its weight from the engine.
  if (shared > 0 && !layer.shared->is_scaled) options.more["shared_experts"] = shared;
  const Kernel kernel = route_kernel(options);
  Bindings bindings = kernel.bindings();
  bindings.sizes["E"] = router.choices;
  bindings.dtypes = {{"F", dtype}};
  if (router.has_bias) bindings.dtypes = {{"F", DType::F32}, {"B", DType::F32}};
  return {kernel, bindings};
}

Part logits_part(const ModelLayer& layer, DType dtype) {
  return {.kernel = Kernel::load("router_logits"),
          .bindings = {{{"E", layer.router->choices}, {"H", layer.hidden}}, {{"F", dtype}}},
          .most_tokens = kFewTokens};
}

std::vector<Part> parts_of(const ModelLayer& layer, const WeightFormat& weights,
                           const ModelOptions& options, DType dtype, const Sweep& sweep) {
  std::vector<Part> parts;
  for (const bool fuses : sweep.fuses_shared) {
    const int64_t shared = fuses ? shared_slots(layer) : 0;
    for (const DType codes : sweep.codes) {
      MoeOptions variant = variant_of(layer.form, dtype);
      variant.codes = codes;
      variant.scales = *weights.fp8_scales;
      parts.push_back(experts_part(layer, variant, options, dtype, shared));
    }
    for (const bool packs : sweep.packs) {
      const auto add = [&](const WeightFormat& packed) {
        const MoeOptions variant = variant_of(layer.form, dtype);
        parts.push_back(experts_part(layer, variant, options, dtype, shared, packed));
      };
      const bool has_codes = packs && !weights.packed_from.empty();
      if (has_codes) add(weights);
      if ((has_codes || weights.fp8_scales) && weights.left_out.empty()) continue;
      const bool is_lossless = has_codes ? flag_variable("ISOBIT_PACK") : packs;
      add({.packed_from = is_lossless && dtype == DType::BF16 ? "lossless" : ""});
    }
    if (auto router = layer.router) {
      parts.push_back(router_part(layer, *router, dtype, shared));
      // vLLM and SGLang mostly apply the scale after the experts.
      router->scale = 1;
      if (shared == 0) parts.push_back(router_part(layer, *router, dtype, shared));
    }
  }
  if (layer.router && size_of(dtype) == 2) parts.push_back(logits_part(layer, dtype));
  if (!layer.shared || !sweep.fuses_shared.contains(false)) return parts;
  const SharedExpert& shared = *layer.shared;
  const int64_t width =
      tensor_shard(shared.width, "the shared expert's width", options.tensor_parallel);
  if (is_shipped(shared.form)) {
    parts.push_back(
        {Kernel::load(shared.form.activation + "_and_mul"), {{{"D", width}}, {{"F", dtype}}}});
  }
  if (shared.is_scaled) {
    parts.push_back(
        {Kernel::load("fused_gate_sigmoid_mul_add"), {{{"H", layer.hidden}}, {{"F", dtype}}}});
  }
  return parts;
}

std::map<DType, Sweep> sweeps_of(const Model& model, const ModelOptions& options) {
  const Signature choices{.name = "a model",
                          .text =
                              "set by its config, but for the token count T, the dtype F, the "
                              "dtype W of FP8 experts, FUSE_SHARED, PACK and LIST_PACKING",
                          .type_parameters = {"F", "W"},
                          .static_sizes = {"FUSE_SHARED", "PACK", "LIST_PACKING"},
                          .dyn_sizes = {"T"}};
  const bool is_fp8 = model.weights.fp8_scales.has_value();
  std::map<DType, Sweep> sweeps;
  for (Bindings& bindings : expand_settings(choices, options.settings)) {
    if (bindings.dtypes.contains("W") && !is_fp8) {
      fail(ErrorKind::Argument, "W is the dtype of FP8 experts, and this model has none");
    }
    bindings.sizes.emplace("PACK",
                           !model.weights.packed_from.empty() || flag_variable("ISOBIT_PACK"));
    for (const std::string& name : choices.static_sizes) {
      if (bindings.sizes[name] > 1) fail(ErrorKind::Argument, "{} is 0 or 1", name);
    }
    bindings.dtypes.insert({{"F", model.dtype}, {"W", model.weights.codes}});
    Sweep& sweep = sweeps[bindings.dtypes.at("F")];
    sweep.fuses_shared.insert(bindings.sizes["FUSE_SHARED"] == 1);
    sweep.packs.insert(bindings.sizes["PACK"] == 1);
    sweep.lists_packing |= bindings.sizes["LIST_PACKING"] == 1;
    if (is_fp8) sweep.codes.insert(bindings.dtypes.at("W"));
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

std::string experts_text(const WeightFormat& weights, const std::map<DType, Sweep>& sweeps) {
  if (weights.fp8_scales) {
    return fmt::format(" with FP8 experts scaled by {}", scaled_by(*weights.fp8_scales));
  }
  if (!sweeps.begin()->second.packs.contains(true)) return "";
  if (!weights.packed_from.empty()) return fmt::format(" with {} experts", weights.name);
  return sweeps.contains(DType::BF16) ? " with losslessly packed experts" : "";
}

std::string summary_of(const Model& model, const std::map<DType, Sweep>& sweeps) {
  std::string dtypes;
  for (const auto& [dtype, sweep] : sweeps)
    dtypes.append(dtypes.empty() ? "" : " and ").append(name_of(dtype));
  const ModelLayer& layer = model.layers.front();
  return fmt::format(
      "{}: {} of {} experts, hidden size {}, width {}, {}{}, {} routing{}{}", model.type,
      layer.top_k, layer.experts, layer.hidden, layer.width, dtypes,
      experts_text(model.weights, sweeps), layer.router ? layer.router->scoring : "its own",
      layer.shared ? fmt::format(", shared width {}", layer.shared->width) : "",
      model.layers.size() > 1 ? fmt::format("; {} kinds of layer in all", model.layers.size())
                              : "");
}

std::vector<std::string> notes_of(const Model& model, const ModelOptions& options) {
  std::vector<std::string> notes = model.notes;
  const auto note = [&](std::string text) {
    if (std::ranges::count(notes, text) == 0) notes.push_back(std::move(text));
  };
  const WeightFormat& weights = model.weights;
  if (!weights.name.empty() && !weights.fp8_scales && weights.packed_from.empty()) {
    note(
        fmt::format("the weights are quantised ({}) in a way that isobit doesn't read; the plan "
                    "is for dequantised ones",
                    weights.name));
  }
  for (const ModelLayer& layer : model.layers) {
    const int64_t width = layer.width / options.tensor_parallel;
    const int64_t padded = expert_shard(layer, weights, options.tensor_parallel);
    const bool has_groups = options.tensor_parallel > 1 && weights.group > 0;
    const int64_t block = weights.fp8_scales == MoeScales::Block ? kScaleBlock
                          : has_groups                           ? weights.group
                                                                 : 1;
    if (padded != width) {
      note(fmt::format("an expert's width on one GPU is {}, which engines pad to {} in MXFP4",
                       width, padded));
    } else if (width % block != 0) {
      note(fmt::format(
          "an expert's width on one GPU is {}, which cuts the checkpoint's blocks of {}; "
          "such weights must be padded or quantised again, or the experts divided with --ep",
          width, block));
    }
    if (layer.shared && !is_shipped(layer.shared->form)) {
      note("the activation of a shared expert beside the others stays with the framework");
    }
  }
  if (!weights.left_out.empty()) {
    note(fmt::format("the quantisation leaves out {}, so the plan has unquantised experts too",
                     weights.left_out));
  }
  return notes;
}

}  // namespace

ModelPlan plan_model(const std::string& path, const ModelOptions& options) {
  const IeeeArithmetic ieee;
  if (std::min(options.tensor_parallel, options.expert_parallel) < 1) {
    fail(ErrorKind::Argument, "a parallel size must be 1 or more");
  }
  const Model model = read_model(path);
  const std::map<DType, Sweep> sweeps = sweeps_of(model, options);
  ModelPlan plan{summary_of(model, sweeps), notes_of(model, options)};
  // Layers that differ may still share a part, such as their router.
  std::set<std::string> names;
  for (const auto& [dtype, sweep] : sweeps) {
    for (const ModelLayer& layer : model.layers) {
      for (Part& part : parts_of(layer, model.weights, options, dtype, sweep)) {
        if (!names.insert(name_of(Case{part.kernel, part.bindings})).second) continue;
        for (const Case& item : part.packing) {
          if (sweep.lists_packing && names.insert(name_of(item)).second)
            plan.workload.push_back(item);
        }
        for (const int64_t count : sweep.tokens) {
          // A count too great for any tensor is refused later, so it only must not overflow.
          const int64_t most = part.most_tokens / part.rows_per_token;
          part.bindings.sizes["T"] = std::min(count, most) * part.rows_per_token;
          plan.workload.push_back({part.kernel, part.bindings});
          if (count >= part.most_tokens) break;
        }
      }
    }
  }
  return plan;
}

}  // namespace isobit
