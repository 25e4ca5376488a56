// What a config says of its layers, and what is planned for them.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "isobit/model.h"
#include "isobit/tuning.h"
#include "models/table.h"
#include "support/files.h"
#include "tests/common/scratch.h"

namespace isobit::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

std::string config_with(std::string_view type, std::string_view keys) {
  return fmt::format(R"({{"model_type": "{}", "hidden_size": 64, "intermediate_size": 32,
      "num_experts": 16, "num_experts_per_tok": 2, "dtype": "bfloat16", {}}})",
                     type, keys);
}

class Plans : public ::testing::Test {
 protected:
  ModelPlan plan(const std::string& config, ModelOptions options = {}) const {
    write_file(folder_.path() / "config.json", config);
    options.settings.emplace_back("T=1");
    ModelPlan result = plan_model(folder_.path(), options);
    validate(result.workload);
    return result;
  }

  std::vector<std::string> names(const std::string& config, ModelOptions options = {}) const {
    std::vector<std::string> all;
    for (const Case& item : plan(config, std::move(options)).workload) all.push_back(name_of(item));
    return all;
  }

  std::string refusal(const std::string& config, ModelOptions options = {}) const {
    try {
      plan(config, std::move(options));
    } catch (const Error& error) {
      return error.kind() == ErrorKind::Argument ? error.what() : "an error of another kind";
    }
    return "no error";
  }

  ScratchFolder folder_;
};

TEST_F(Plans, AKeyThatChangesTheLayerIsFollowedOrRefused) {
  for (const char* type : {"deepseek_v3", "qwen3_moe", "new_moe"}) {
    const std::vector<std::string> plain = names(config_with(type, ""));
    for (const auto& [key, value] :
         std::map<std::string, std::string>{{"scoring_func", R"("sqrtsoftplus")"},
                                            {"score_function", R"("tanh")"},
                                            {"moe_latent_size", "16"},
                                            {"routed_expert_hidden_size", "16"},
                                            {"swiglu_limit", "10"},
                                            {"swiglu_alpha", "1.5"},
                                            {"mlp_gate_softcap", "4"},
                                            {"zero_expert_num", "16"},
                                            {"shared_intermediate_size", "48"},
                                            {"moe_apply_router_weight_on_input", "true"},
                                            {"expert_output_scale", "2.0"},
                                            {"router_temperature", "0.5"},
                                            {"moe_config", R"({"new": 1})"},
                                            {"moe_use_attention_router", "true"},
                                            {"sparse_moe_topk", "2"},
                                            {"expert_capacity", "64"},
                                            {"gating_func", R"("sigmoid")"},
                                            {"use_glu", "false"},
                                            {"mlp_bias", "true"},
                                            {"ffn_act", R"("relu")"}}) {
      const std::string config = config_with(type, fmt::format(R"("{}": {})", key, value));
      if (const std::string error = refusal(config); error != "no error") {
        EXPECT_THAT(error, HasSubstr(key));
      } else {
        EXPECT_NE(names(config), plain) << type << " " << key;
      }
    }
  }
}

TEST_F(Plans, KeysThatChangeNothingAreNoObstacle) {
  const ModelPlan inert = plan(config_with("qwen3_moe", R"("router_aux_loss_coef": 0.1, "top_k": 50,
      "moe_layer_freq": [0, 1], "index_topk": 2048, "moe_new": null)"));
  EXPECT_THAT(inert.notes, IsEmpty());
  EXPECT_THAT(plan(config_with("qwen3_moe", R"("moe_shuffle": false)")).notes,
              ElementsAre(HasSubstr("off: moe_shuffle")));
}

TEST_F(Plans, ANullTurnsOffWhatTheFamilyHas) {
  EXPECT_EQ(
      names(config_with("kimi_k2", R"("n_shared_experts": null, "routed_scaling_factor": null)")),
      names(config_with("kimi_k2", R"("n_shared_experts": 0, "routed_scaling_factor": 1)")));
}

TEST_F(Plans, ExpertsWorkInTheLatentChannelsAndTheSharedGateInAll) {
  const std::string config =
      config_with("qwen2_moe", R"("moe_latent_size": 16, "shared_expert_intermediate_size": 8)");
  EXPECT_THAT(names(config), ElementsAre("moe/E=16/F=bf16/H=16/I=32/S=2/T=1", StartsWith("route"),
                                         "router_logits/E=16/F=bf16/H=64/T=1",
                                         "silu_and_mul/D=8/F=bf16/T=1", HasSubstr("/H=64/")));
  EXPECT_THAT(plan(config).notes, ElementsAre(HasSubstr("16 channels stays with the framework")));
}

TEST_F(Plans, ARouterOfItsOwnStaysWithTheFrameworkAndTheRestIsPlanned) {
  EXPECT_THAT(names(config_with("inkling", R"("n_shared_experts": 0)")),
              ElementsAre(StartsWith("moe/")));
  EXPECT_THAT(plan(config_with("inkling", R"("n_shared_experts": 0)")).notes,
              ElementsAre(HasSubstr("the router stays with the framework")));
}

TEST_F(Plans, TheNewestFamiliesGetTheirOwnExperts) {
  const auto experts = [&](std::string_view type, std::string_view keys) {
    return plan(config_with(type, keys)).workload.at(0).kernel.source();
  };
  EXPECT_EQ(experts("deepseek_v4", ""), moe_source({.more = {{"limit", 10.0}}}));
  EXPECT_EQ(experts("nemotron_h", ""),
            moe_source({.activation = "relu2", .more = {{"gated", false}}}));
  EXPECT_EQ(experts("minimax_m3", R"("hidden_act": "swigluoai")"),
            moe_source({.activation = "swigluoai", .more = {{"interleaved", false}}}));
  EXPECT_EQ(experts("kimi_linear", R"("hidden_act": "situ", "activation_situ_beta": 4.0,
                                      "activation_situ_linear_beta": 25.0)"),
            moe_source({.more = {{"gate_softcap", 4.0}, {"up_softcap", 25.0}}}));
  // The layers differ in their experts alone.
  EXPECT_THAT(names(config_with("step3p5", R"("swiglu_limits": [0, 7, 0.0])")),
              ElementsAre(StartsWith("moe/"), StartsWith("route/"), StartsWith("router_logits/"),
                          StartsWith("fused_experts/")));
}

TEST_F(Plans, SizesMayBeNestedOrDifferByLayer) {
  EXPECT_THAT(names(R"({"model_type": "dbrx", "d_model": 64, "ffn_config": {"moe_num_experts": 16,
                  "moe_top_k": 4, "ffn_hidden_size": 32, "ffn_act_fn": {"name": "silu"}}})"),
              ElementsAre("moe/E=16/F=bf16/H=64/I=32/S=4/T=1", HasSubstr("RENORMALIZE=1"),
                          StartsWith("router_logits/")));
  const Model model = parse_model(fmt::format(
      R"({{"thinker_config": {{"text_config": {}}}, "talker_config": {{"text_config": {}}}}})",
      config_with("hunyuan", R"("num_shared_expert": [1, 2, 1])"),
      config_with("qwen3_moe", R"("per_layer_config": {"3": {"moe_intermediate_size": 8}})")));
  std::vector<std::pair<int64_t, int64_t>> widths;
  widths.reserve(model.layers.size());
  for (const ModelLayer& layer : model.layers) {
    widths.emplace_back(layer.width, layer.shared ? layer.shared->width : 0);
  }
  EXPECT_EQ(widths, (decltype(widths){{32, 0}, {8, 0}, {32, 32}, {32, 64}}));
}

TEST_F(Plans, AClassNamesTheFamilyWhereNoTypeDoes) {
  const Model model = parse_model(R"({"architectures": ["LongcatFlashForCausalLM"], "moe_topk": 3,
      "hidden_size": 64, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 32,
      "n_routed_experts": 16, "zero_expert_num": 8})");
  EXPECT_EQ(model.layers.at(0).width, 32);
  EXPECT_EQ(model.layers.at(0).router,
            (ModelRouter{.choices = 24, .renormalize = false, .has_bias = true, .scale = 6}));
}

TEST_F(Plans, SharedExpertsMayBeSlotsAmongTheOthers) {
  const std::string config = config_with("glm4_moe", R"("n_shared_experts": 2)");
  EXPECT_THAT(names(config, {.settings = {"FUSE_SHARED=1"}}),
              ElementsAre("moe/E=18/F=bf16/H=64/I=32/S=4/T=1", HasSubstr("/E=16/F=f32/G=1/K=2/"),
                          StartsWith("router_logits/")));
  EXPECT_THAT(names(config, {.expert_parallel = 2, .settings = {"FUSE_SHARED=1"}}),
              Contains(HasSubstr("/E=10/F=bf16/G=18/")));
  EXPECT_EQ(names(config, {.settings = {"FUSE_SHARED=0,1"}}).size(), 6);
  EXPECT_THAT(refusal(config_with("granitemoeshared", R"("shared_intermediate_size": 48)"),
                      {.settings = {"FUSE_SHARED=1"}}),
              HasSubstr("48 by 64, beside 32 by 64"));
}

TEST_F(Plans, TheFormatMayBeOnlyInModelOptsFile) {
  const auto with = [&](std::string_view keys) {
    write_file(folder_.path() / "hf_quant_config.json",
               fmt::format(R"({{"quantization": {{{}}}}})", keys));
    return plan(config_with("qwen3_moe", ""));
  };
  EXPECT_THAT(with(R"("quant_algo": "NVFP4")").summary, HasSubstr("with nvfp4 experts"));
  EXPECT_THAT(with(R"("quant_algo": "FP8")").summary, HasSubstr("FP8 experts scaled by tensors"));
  EXPECT_THAT(with(R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {
      "layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "layers.0.o_proj": {"quant_algo": "FP8"}})")
                  .summary,
              HasSubstr("with nvfp4 experts"));
}

TEST_F(Plans, TheFormatMayHaveItsOlderKeyAndLeaveLayersOutByAPattern) {
  const std::string config = config_with("qwen3_moe", R"("compression_config": {
      "quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"-:.*layers.0..*": {}}})");
  EXPECT_THAT(plan(config).summary, HasSubstr("with int4 experts"));
  EXPECT_THAT(plan(config).notes, Contains(HasSubstr("unquantised experts too")));
  EXPECT_EQ(parse_weight_format(config).packed_from, "gptq");
}

TEST(WeightFormats, FourBitOnesSayHowToPackOrWhyNot) {
  const auto read = [](const std::string& keys) {
    const WeightFormat format = parse_weight_format(R"({"quantization_config": {)" + keys + "}}");
    if (format.packed_from.empty()) return format.name;
    return fmt::format("{} {} {}", format.packed_from, format.group, format.has_zeros);
  };
  const std::string gptq = R"("quant_method": "gptq", "bits": 4, "group_size": )";
  const std::string awq = R"("quant_method": "awq", "bits": 4, "group_size": 64, "version": )";
  const auto compressed = [](const std::string& weights) {
    return R"("quant_method": "compressed-tensors", "config_groups": {
        "a": {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 8}},
        "b": {"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, )" +
           weights + "}}}";
  };
  for (const auto& [keys, expected] : std::vector<std::pair<std::string, std::string>>{
           {R"("quant_method": "mxfp4")", "mxfp4 32 false"},
           {gptq + R"(128, "sym": true)", "gptq 128 false"},
           {gptq + R"(32, "sym": false, "checkpoint_format": "gptq_v2")", "gptq_v2 32 true"},
           {gptq + R"(-1, "desc_act": true)", "gptq 0 false"},
           {gptq + R"(128, "desc_act": true)", "gptq with desc_act"},
           {gptq + R"(128, "checkpoint_format": "marlin")", "gptq as marlin"},
           {gptq + R"(128, "dynamic": {"+:.*experts.*": {"bits": 8}})", "gptq with dynamic"},
           {gptq + R"(128, "dynamic": {"-:.*experts.*": {}, ".*attn": {"bits": 8}})",
            "gptq 128 false"},
           {awq + R"("GEMM")", "awq 64 true"},
           {awq + R"("gemv")", "awq as gemv"},
           {compressed(R"("type": "float", "group_size": 16)"), "nvfp4 16 false"},
           {compressed(R"("type": "float", "group_size": 64)"), "compressed-tensors"},
           {compressed(R"("group_size": 32, "symmetric": false, "actorder": "weight")"),
            "int4 32 true"},
           {compressed(R"("group_size": 32, "actorder": "group")"), "int4 with actorder"}}) {
    EXPECT_EQ(read(keys), expected) << keys;
  }
}

TEST_F(Plans, TooManyLayersAreRefused) {
  const std::vector<int> limits(5000, 1);
  EXPECT_THAT(refusal(config_with("mixtral",
                                  fmt::format(R"("swiglu_limits": [{}])", fmt::join(limits, ",")))),
              HasSubstr("limit of 4096 layers"));
}

// A misspelt field would be passed over in silence.
TEST(Families, EachHasOnlyFieldsAndTypesOfItsOwn) {
  const nlohmann::json& table = models::family_table();
  for (const nlohmann::json& family : table.at("families")) {
    for (const auto& item : family.items()) {
      const std::string& key = item.key();
      EXPECT_TRUE(key == "types" || key == "ignores" || table.at("fields").contains(key)) << key;
    }
    for (const nlohmann::json& type : family.at("types")) {
      EXPECT_EQ(models::family_of_type(type.get<std::string>()), &family) << type;
    }
  }
}

}  // namespace
}  // namespace isobit::testing
