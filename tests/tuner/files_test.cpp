// Workload files and models' configs.

#include <gmock/gmock.h>

#include "isobit/constants.h"
#include "isobit/moe.h"
#include "isobit/pack.h"
#include "isobit/route.h"
#include "isobit/tuning.h"
#include "runtime/calls/schedule_choice.h"
#include "support/files.h"
#include "tests/common/scratch.h"
#include "tuner/cases/subject.h"

namespace isobit::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<std::string> names_of(const Workload& workload) {
  std::vector<std::string> names;
  std::ranges::transform(workload, std::back_inserter(names),
                         [](const Case& item) { return name_of(item); });
  return names;
}

// Without the hashes of their texts.
std::vector<std::string> shapes_of(const Workload& workload) {
  std::vector<std::string> names = names_of(workload);
  for (std::string& name : names) name = name.substr(0, name.find("/@"));
  return names;
}

std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == ErrorKind::Argument ? error.what() : "an error of another kind";
  }
  return "no error";
}

// The same ASCII text with a byte-order mark, with CRLF, and as UTF-16.
std::vector<std::string> resaved(const std::string& text) {
  std::string crlf;
  std::string wide = "\xff\xfe";
  for (const char c : text) {
    crlf += c == '\n' ? "\r\n" : std::string(1, c);
    wide += {c, '\0'};
  }
  return {"\xef\xbb\xbf" + text, crlf, wide};
}

class Files : public ::testing::Test {
 protected:
  std::string save(const std::string& text, const std::string& name = "file.json") const {
    write_file(folder_.path() / name, text);
    return folder_.path() / name;
  }

  Workload read(const std::string& text, DeviceKind device = DeviceKind::Cuda) const {
    return read_workload(save(text), device);
  }

  ScratchFolder folder_;
};

const std::string kWorkload = R"({"version": 1, "kernels": [
  {"kernel": "silu_and_mul", "set": {"T": [1, 8], "F": ["bf16", "float16"], "D": 64},
   "host": {"T": 2}},
  {"kernel": "gather", "set": {"F": "u8", "M": 2, "P": 3, "K": 4, "row": "i32"}, "routing": "zipf",
   "layout": {"x": {"strides": [1, 3], "offset": 1}, "y": {"row_padding": 2}}}
]})";

TEST_F(Files, AWorkloadSweepsItsListsWithDynSizesInnermost) {
  EXPECT_THAT(
      names_of(read(kWorkload)),
      ElementsAre("silu_and_mul/D=64/F=bf16/T=1", "silu_and_mul/D=64/F=bf16/T=8",
                  "silu_and_mul/D=64/F=f16/T=1", "silu_and_mul/D=64/F=f16/T=8",
                  "gather/F=u8/K=4/M=2/P=3/row=i32/x.strides=1,3/x.offset=1/y.row_padding=2/zipf"));
  EXPECT_EQ(names_of(read(kWorkload, DeviceKind::Cpu))[0], "silu_and_mul/D=64/F=bf16/T=2");
}

TEST_F(Files, AWorkloadReadsAlikeHoweverItIsSaved) {
  const auto clean = names_of(read(kWorkload));
  for (const std::string& text : resaved(kWorkload)) EXPECT_EQ(names_of(read(text)), clean);
  EXPECT_THAT(names_of(read(R"(// By hand.
      {"Kernels": [{"Kernel": "silu_and_mul", "set": {"T": "1", "F": "BF16", "D": 64.0,},},]})")),
              ElementsAre(clean[0]));
}

TEST_F(Files, AWrittenWorkloadReadsBackWithNoOtherFile) {
  save("kernel twice(x: f32[dyn N]) -> (y: f32[N]) { y[n] = f32(2 * x[n]) }", "mine.kern");
  Workload workload = read(R"({"kernels": [{"kernel": "mine.kern:twice", "set": {"N": 3}}]})");
  std::ranges::move(read(kWorkload), std::back_inserter(workload));
  std::filesystem::remove(folder_.path() / "mine.kern");
  EXPECT_EQ(names_of(read(workload_json(workload))), names_of(workload));
}

TEST_F(Files, ALogOfMissesIsAWorkloadWithoutItsRepeats) {
  const std::string line = R"({"kernel":"silu_and_mul","set":{"F":"f16","D":8,"T":3}})";
  EXPECT_THAT(names_of(read("{\"version\":1}\n" + line + "\n" + line + "\n")),
              ElementsAre("silu_and_mul/D=8/F=f16/T=3"));
  EXPECT_THAT(names_of(read("# Monday\n{\"version\":1}\n" + line + "\n// {\"ker")),
              ElementsAre("silu_and_mul/D=8/F=f16/T=3"));
  EXPECT_THAT(refusal([&] { read("{\"version\":1}\n" + line + "\n{ker}"); }), HasSubstr("line 3"));
}

TEST_F(Files, ALineOfALogThatIsCutAnywhereCostsAWarning) {
  const std::string line = R"({"kernel":"silu_and_mul","set":{"F":"f16","D":8,"T":3}})";
  const std::string torn = R"({"set":{"N":1},"source":"# \"}}\" \\\n"})";
  for (size_t length = 1; length < torn.size(); ++length) {
    const std::string path =
        save("{\"version\":1}\n" + torn.substr(0, length) + "\n" + line, std::to_string(length));
    ::testing::internal::CaptureStderr();
    EXPECT_NO_THROW(EXPECT_EQ(read_workload(path, DeviceKind::Cpu).size(), 1));
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("line 2 of " + path));
  }
}

TEST_F(Files, ABadWorkloadIsRefusedWithTheCause) {
  const auto entry = [](const std::string& rest) {
    return R"({"kernels": [{"kernel": "silu_and_mul", )" + rest + "}]}";
  };
  const std::string sized = R"("set": {"F": "f16", "T": 2, "D": 8}, )";
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "is not JSON"},
           {"{\n\"kernels\": [}", "line 2"},
           {"[]", "not an object"},
           {std::string(1000, '['), "nests deeper"},
           {R"({"version": 2, "suites": []})", "version 2"},
           {R"({"kernels": []})", "lists no kernels"},
           {R"({"model_type": "mixtral"})", "use --model"},
           {R"({"kernels": [{"kernel": "sillu"}]})", "entry 1: 'sillu'"},
           {entry(R"("sets": {})"), "the key \"sets\""},
           {entry(R"("set": {"T": 1, "T": 2})"), "\"T\" twice"},
           {entry(R"("set": {"T": 1.5})"), "T is 1.5"},
           {entry(R"("set": {"T": "16,384"})"), "use a list"},
           {entry(R"("set": {"T": -1})"), "'-1' is not a size"},
           {entry(R"("set": {"F": "f17"})"), "'f17' is not a dtype"},
           {entry(R"("set": {"N": 1})"), "no size or type 'N'"},
           {entry(R"("set": {"F": "f16", "T": 1099511627776, "D": 1000})"), "2^48 bytes"},
           {entry(R"("set": {"F": "f16", "T": 0, "D": 1},
                     "layout": {"x": {"strides": [-9223372036854775808, -9223372036854775808]}})"),
            "2^48 bytes"},
           {entry(sized + R"("routing": "skewed")"), "'skewed' is not a routing"},
           {entry(sized + R"("layout": {"z": {}})"), "no parameter 'z'"},
           {entry(sized + R"("layout": {"x": {"strides": [1]}})"), "x has 2 axes"},
           {entry(sized + R"("layout": {"y": {"strides": [4, 1]}})"), "must not overlap"}}) {
    EXPECT_THAT(refusal([&] { read(text); }), HasSubstr(cause));
  }
}

TEST(Names, TellProgramsApartAndNothingElse) {
  const auto name = [](const std::string& above, const std::string& value) {
    const std::string kernel = "kernel k(x: f32[]) -> (y: f32[]) { y = " + value + " }";
    return name_of({Kernel::from_source(above + kernel, "k")});
  };
  const std::string functions = "fn f(a) = a + 1 fn g(a) = f(a) ";
  const std::string usual = name(functions, "g(x)");
  EXPECT_THAT(usual, ::testing::MatchesRegex("k/@[0-9a-f]{8}"));
  EXPECT_NE(name(functions, "f(x)"), usual);
  EXPECT_NE(name("fn f(a) = a + 2 fn g(a) = f(a) ", "g(x)"), usual);
  EXPECT_EQ(name(functions, "g( x )  # A comment.\r\n"), usual);
  EXPECT_EQ(name(functions + "fn k(a) = a kernel j() -> (y: f32[]) { y = k(1) } ", "g(x)"), usual);

  const std::string norm = Kernel::load("rms_norm").source();
  const auto norm_name = [](const std::string& text) {
    return name_of({Kernel::from_source(text), {.sizes = {{"H", 8}}}});
  };
  EXPECT_EQ(norm_name("# A copy.\n" + norm), "rms_norm/H=8");
  EXPECT_NE(norm_name(with_constant(norm, "eps", 1e-5F)),
            norm_name(with_constant(norm, "eps", 1e-6F)));
}

// Users' histories go by these, so a release must print its variants with the same tokens.
TEST(Names, OfPrintedVariantsStayAsReleased) {
  const auto name = [](const std::string& text) { return name_of({Kernel::from_source(text)}); };
  EXPECT_EQ(name(moe_source({.activation = "gelu", .expert_map = true})),
            "fused_experts/@554c2320");
  EXPECT_EQ(name(moe_source({.codes = DType::E4M3, .expert_map = true})),
            "fused_experts/@f8e1cbc3");
  EXPECT_EQ(name(with_constant(Kernel::load("rms_norm").source(), "eps", 1e-6F)),
            "rms_norm/@9fccf011");
  EXPECT_EQ(name(route_kernel({}).source()), "route/@474a89e8");
  EXPECT_EQ(name(route_kernel({.has_bias = true, .scale = 2.5}).source()), "route/@ecf80ce0");
}

// Every later release must read these files.
TEST(Workloads, OfVersionOneAreRead) {
  const auto gather = [](const std::string& rows) {
    return "gather/F=u8/K=4/M=" + rows +
           "/P=3/row=i32/x.row_padding=5/y.strides=8,2/y.offset=1/zipf";
  };
  EXPECT_THAT(names_of(read_workload("tests/tuner/data/version1.json", DeviceKind::Cuda)),
              ElementsAre(gather("2"), gather("4"), "k/N=7/@bc37b86f"));
  EXPECT_THAT(names_of(read_workload("tests/tuner/data/version1.json", DeviceKind::Cpu)),
              ElementsAre(gather("1"), "k/N=7/@bc37b86f"));
  EXPECT_THAT(names_of(read_workload("tests/tuner/data/version1.jsonl", DeviceKind::Cpu)),
              ElementsAre("silu_and_mul/D=8/F=f16/T=3/x.strides=1,3"));
}

TEST(Workloads, ThoseOfTheRepositoryAreSound) {
  EXPECT_EQ(read_workload("bench/workloads/moe.json", DeviceKind::Cuda).size(), 24);
  for (const auto& file : std::filesystem::directory_iterator("bench/workloads")) {
    if (file.path().extension() == ".kern") continue;
    EXPECT_NO_THROW(read_workload(file.path(), DeviceKind::Cuda)) << file.path();
  }
  EXPECT_NO_THROW(read_workload("examples/quickstart.json", DeviceKind::Cuda));
}

std::string config_of(const std::string& model) { return "tests/tuner/models/" + model + ".json"; }

ModelPlan plan_for_one_token(const std::string& path, int64_t tp = 1, int64_t ep = 1) {
  ModelPlan plan = plan_model(path, {tp, ep, {"T=1"}});
  validate(plan.workload);
  return plan;
}

TEST(Models, EachFamilyGetsItsLayerItsRouterAndItsSharedExpert) {
  const std::string gate = "fused_gate_sigmoid_mul_add/F=bf16/H=2048/T=1";
  const auto route = [](const std::string& head, int renormalizes, int sigmoid, int groups = 1) {
    return (head.starts_with("B=f32/") ? "route/B=f32/BIASED=1/" + head.substr(6)
                                       : "route/BIASED=0/" + head) +
           "/RENORMALIZE=" + std::to_string(renormalizes) + "/SIGMOID=" + std::to_string(sigmoid) +
           "/T=1/TOP_G=" + std::to_string(groups);
  };
  const auto shared = [](int width) {
    return "silu_and_mul/D=" + std::to_string(width) + "/F=bf16/T=1";
  };
  const std::map<std::string, std::vector<std::string>> plans{
      {"mixtral", {"moe/E=8/F=bf16/H=4096/I=14336/S=2/T=1", route("E=8/F=bf16/G=1/K=2", 1, 0)}},
      {"qwen3_30b", {"moe/E=128/F=bf16/H=2048/I=768/S=8/T=1", route("E=128/F=bf16/G=1/K=8", 1, 0)}},
      {"qwen3_235b_fp8",
       {"moe_fp8/E=128/F=bf16/H=4096/I=1536/S=8/T=1", route("E=128/F=bf16/G=1/K=8", 1, 0)}},
      {"qwen3_next",
       {"moe/E=512/F=bf16/H=2048/I=512/S=10/T=1", route("E=512/F=bf16/G=1/K=10", 1, 0), shared(512),
        gate}},
      {"qwen3_5",
       {"moe/E=256/F=bf16/H=2048/I=512/S=8/T=1", route("E=256/F=bf16/G=1/K=8", 1, 0), shared(512),
        gate}},
      {"deepseek_v3",
       {"moe_fp8/E=256/F=bf16/H=7168/I=2048/S=8/T=1", route("B=f32/E=256/F=f32/G=8/K=8", 1, 1, 4),
        route("B=f32/E=256/F=f32/G=8/K=8", 1, 1, 4), shared(2048)}},
      {"glm4_5_air",
       {"moe/E=128/F=bf16/H=4096/I=1408/S=8/T=1", route("B=f32/E=128/F=f32/G=1/K=8", 1, 1),
        shared(1408)}},
      {"glm5",
       {"moe/E=256/F=bf16/H=6144/I=2048/S=8/T=1", route("B=f32/E=256/F=f32/G=1/K=8", 1, 1),
        route("B=f32/E=256/F=f32/G=1/K=8", 1, 1), shared(2048)}},
      {"kimi_k2",
       {"moe_fp8/E=384/F=bf16/H=7168/I=2048/S=8/T=1", route("B=f32/E=384/F=f32/G=1/K=8", 1, 1),
        route("B=f32/E=384/F=f32/G=1/K=8", 1, 1), shared(2048)}},
      {"gpt_oss",
       {"fused_experts/E=128/F=bf16/H=2880/I=2880/S=4/T=1", route("E=128/F=bf16/G=1/K=4", 1, 0)}},
      {"llama4_scout",
       {"fused_experts/E=16/F=bf16/H=5120/I=8192/S=1/T=1", route("E=16/F=bf16/G=1/K=1", 0, 1),
        shared(8192)}},
      {"olmoe", {"moe/E=64/F=bf16/H=2048/I=1024/S=8/T=1", route("E=64/F=bf16/G=1/K=8", 0, 0)}}};
  for (const auto& [model, names] : plans) {
    std::vector<std::string> planned = shapes_of(plan_for_one_token(config_of(model)).workload);
    const auto makes_logits = [](const std::string& name) {
      return name.starts_with("router_logits/");
    };
    EXPECT_EQ(std::erase_if(planned, makes_logits), 1) << model;
    EXPECT_EQ(planned, names) << model;
  }
}

TEST(Models, ARoutersProductIsNotDivided) {
  EXPECT_THAT(shapes_of(plan_for_one_token(config_of("qwen3_30b"), 2, 4).workload),
              ::testing::Contains("router_logits/E=128/F=bf16/H=2048/T=1"));
}

TEST(Models, TheTypeDecidesWhatTheKeysLeaveOut) {
  const auto source = [](const std::string& model, size_t part) {
    return plan_for_one_token(config_of(model)).workload.at(part).kernel.source();
  };
  MoeOptions gpt_oss{.activation = "swigluoai", .w1_bias = DType::BF16, .w2_bias = DType::BF16};
  for (const char* name : {"w1", "w2"})
    gpt_oss.more.merge(packed_options({PackedFormat::Mxfp4}, name));
  EXPECT_EQ(source("gpt_oss", 0), moe_source(gpt_oss));
  EXPECT_EQ(source("llama4_scout", 0), moe_source({.weight_on_input = true}));
  const std::string route = Kernel::load("route").source();
  const std::string unscaled = with_constant(route, "scale", 1);
  for (const auto& [model, text] : {std::pair{"glm4_5_air", unscaled},
                                    {"kimi_k2", with_constant(route, "scale", 2.827F)},
                                    {"olmoe", with_constant(unscaled, "bias", 0)}}) {
    const Case planned = plan_for_one_token(config_of(model)).workload.at(1);
    EXPECT_EQ(name_of(planned), name_of(Case{Kernel::from_source(text), planned.bindings}));
  }
  // Engines that apply the scale later call the router without it.
  const Case second = plan_for_one_token(config_of("kimi_k2")).workload.at(2);
  EXPECT_EQ(name_of(second), name_of(Case{Kernel::from_source(unscaled), second.bindings}));
}

TEST(Models, ParallelismDividesTheWidthAndTheExperts) {
  const std::string qwen = config_of("qwen3_30b");
  EXPECT_EQ(shapes_of(plan_for_one_token(qwen, 8, 4).workload)[0],
            "fused_experts/E=32/F=bf16/G=128/H=2048/I=96/S=8/T=1");
  EXPECT_THAT(refusal([&] { plan_for_one_token(config_of("glm5"), 3); }), HasSubstr("isobit pad"));
  EXPECT_THAT(refusal([&] { plan_for_one_token(qwen, 1, 3); }), HasSubstr("128 experts"));
  EXPECT_EQ(name_of(plan_model(qwen).workload.at(14)), "moe/E=128/F=bf16/H=2048/I=768/S=8/T=16384");
}

TEST_F(Files, AConfigReadsAlikeHoweverItIsSavedAndFromItsFolder) {
  const std::string path = config_of("qwen3_5");
  const auto clean = names_of(plan_for_one_token(path).workload);
  std::vector<std::string> texts = resaved(read_file(path, 1 << 20));
  texts.push_back(R"({"time_step_limit": [0.0, Infinity], )" + read_file(path, 1 << 20).substr(1));
  for (const std::string& text : texts) {
    save(text, "config.json");
    EXPECT_EQ(names_of(plan_for_one_token(folder_.path()).workload), clean);
  }
}

// Variants are expanded from one kernel, so a change to that kernel can strand their entries.
TEST_F(Files, TheShippedTableServesModelsLayersAndRouters) {
  for (const char* model : {"gpt_oss", "llama4_scout", "deepseek_v3", "kimi_k2", "glm5"}) {
    const ModelOptions options{.tensor_parallel = 8, .settings = {"T=1", "PACK=0"}};
    const Workload workload = plan_model(config_of(model), options).workload;
    for (const Case& item : {workload.at(0), workload.at(1)}) {
      const tuner::Subject subject = tuner::subject_of(item, find_target("sm_90a"));
      EXPECT_EQ(runtime::choose_schedule(subject.specialization, subject.dyn).origin, "shipped")
          << name_of(item);
    }
  }
  const Case packed =
      plan_model(config_of("qwen3_30b"), {.settings = {"T=32", "PACK=1"}}).workload.at(0);
  const tuner::Subject subject = tuner::subject_of(packed, find_target("sm_90a"));
  EXPECT_EQ(runtime::choose_schedule(subject.specialization, subject.dyn).origin, "shipped");
}

TEST(Models, EachPackedBenchmarkCopiesItsCodesAndIsInTheShippedTable) {
  for (const Case& item : read_workload("bench/workloads/moe_packed.json", DeviceKind::Cuda)) {
    const tuner::Subject subject = tuner::subject_of(item, find_target("sm_90a"));
    const auto choice = runtime::choose_schedule(subject.specialization, subject.dyn);
    EXPECT_TRUE(choice.origin == "shipped" && choice.exact) << name_of(item);
    for (const auto& note : codegen::explain(subject.specialization.problem, choice.schedule)) {
      EXPECT_THAT(note.reason, ::testing::Not(HasSubstr("loaded one by one"))) << name_of(item);
    }
  }
}

TEST(Models, AWidthThatCutsScaleBlocksIsNoted) {
  const std::string qwen = config_of("qwen3_235b_fp8");
  EXPECT_THAT(plan_for_one_token(qwen, 4).notes, ::testing::IsEmpty());
  EXPECT_THAT(plan_for_one_token(qwen, 8).notes, ElementsAre(HasSubstr("192, which cuts")));
}

TEST_F(Files, TheQuantizationConfigChoosesTheScales) {
  const auto plan = [&](const std::string& quantization) {
    return plan_for_one_token(save(
        R"({"model_type": "qwen3_moe", "hidden_size": 64, "intermediate_size": 128, "dtype": "bfloat16",
                 "num_experts": 4, "num_experts_per_tok": 2, "quantization_config": {)" +
        quantization + "}}"));
  };
  const auto compressed = [](const std::string& weights) {
    return R"("quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {)" +
           weights + "}}}";
  };
  const std::string floats = R"("type": "float", "num_bits": 8, )";
  for (const auto& [keys, scales] : std::vector<std::pair<std::string, MoeScales>>{
           {R"("quant_method": "FP8", "weight_block_size": [128, "128"])", MoeScales::Block},
           {R"("quant_method": "fp8", "weight_block_size": null)", MoeScales::Tensor},
           {R"("quant_method": "fbgemm_fp8")", MoeScales::Channel},
           {compressed(floats + R"("strategy": "channel")"), MoeScales::Channel},
           {compressed(floats + R"("strategy": "block", "block_structure": [128, 128])"),
            MoeScales::Block}}) {
    EXPECT_EQ(plan(keys).workload[0].kernel.source(),
              moe_source({.codes = DType::E4M3, .scales = scales}))
        << keys;
    EXPECT_THAT(plan(keys).notes, ::testing::IsEmpty());
  }
  for (const std::string& keys : std::vector<std::string>{
           R"("quant_method": "fp8", "weight_block_size": [1, 32])",
           R"("quant_method": "fp8", "fmt": "e5m2")", R"("bits": 4)",
           compressed(R"("type": "int", "num_bits": 8, "strategy": "channel")")}) {
    EXPECT_EQ(plan(keys).workload[0].kernel.source(), moe_source({})) << keys;
    EXPECT_THAT(plan(keys).notes, ElementsAre(HasSubstr("dequantised")));
  }
  EXPECT_EQ(plan(R"("quant_method": "fp8", "fmt": "e4m3fnuz")").workload[0].kernel.source(),
            moe_source({.codes = DType::E4M3Fnuz, .scales = MoeScales::Tensor}));

  const auto leaving_out = [&](const std::string& modules) {
    return plan(R"("quant_method": "fbgemm_fp8", )" + modules);
  };
  for (const char* modules :
       {R"("modules_to_not_convert": ["lm_head", "model.layers.0.mlp.experts.3.up_proj"])",
        R"("ignored_layers": ["model.layers.61"])", R"("ignore": ["re:.*layers\\.0\\.mlp.*"])",
        R"("ignore": ["re:model.layers.[0-2].*"])",
        R"("ignore": ["re:model.layers.(0|6\\d).*"])"}) {
    const ModelPlan both = leaving_out(modules);
    ASSERT_EQ(both.workload.size(), 4) << modules;
    EXPECT_EQ(both.workload[1].kernel.source(), moe_source({}));
    EXPECT_THAT(both.notes, ElementsAre(HasSubstr("layers")));
  }
  const ModelPlan only_fp8 = leaving_out(R"("modules_to_not_convert": [
      "", "re:.*mlp.gate$", "model.layers.3.mlp.shared_experts", "model.layers.0.mlp.up_proj",
      "re:model.layers.[0-2].self_attn.*"])");
  EXPECT_EQ(only_fp8.workload.size(), 3);
  EXPECT_THAT(only_fp8.summary, HasSubstr("FP8 experts scaled by channels"));
  EXPECT_THAT(refusal([&] { leaving_out(R"("ignore": [3])"); }), HasSubstr("of ignore is 3"));
}

TEST(Models, WIsTheDtypeOfFp8Experts) {
  const auto plan = [](const std::string& model, const std::string& setting) {
    return plan_model(config_of(model), {.settings = {"T=1", setting}}).workload;
  };
  const Workload both = plan("qwen3_235b_fp8", "W=e4m3,e4m3fnuz");
  ASSERT_EQ(both.size(), 4);
  EXPECT_EQ(both[0].kernel.source(), moe_source({.codes = DType::E4M3}));
  EXPECT_EQ(both[1].kernel.source(), moe_source({.codes = DType::E4M3Fnuz}));
  EXPECT_THAT(refusal([&] { plan("qwen3_235b_fp8", "W=i8"); }), HasSubstr("e4m3fnuz, not i8"));
  EXPECT_THAT(refusal([&] { plan("qwen3_30b", "W=e4m3"); }), HasSubstr("has none"));
}

TEST_F(Files, TheRouterFollowsTheTypeAndTheMethod) {
  const auto router = [&](const std::string& type, const std::string& keys) {
    const std::string path = save(R"({"hidden_size": 64, "intermediate_size": 32, "num_experts": 8,
        "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, )" +
                                  keys + R"("model_type": ")" + type + "\"}");
    const auto sizes = plan_for_one_token(path).workload.at(1).bindings.sizes;
    return std::vector{sizes.at("SIGMOID"), sizes.at("BIASED"), sizes.at("G")};
  };
  const std::string greedy = R"("topk_method": "greedy", )";
  EXPECT_THAT(router("deepseek_v2", greedy), ElementsAre(0, 0, 1));
  EXPECT_THAT(router("deepseek_v2", R"("topk_method": "group_limited_greedy", )"),
              ElementsAre(0, 0, 4));
  EXPECT_THAT(router("new_moe", R"("use_routing_bias": true, )"), ElementsAre(0, 1, 4));
  for (const char* type : {"deepseek_v32", "glm4_moe_lite", "glm4v_moe_text", "minimax_m2"}) {
    EXPECT_THAT(router(type, greedy), ElementsAre(1, 1, 4)) << type;
  }
}

TEST(Models, TheSummaryHasTheDtypesThatArePlanned) {
  EXPECT_THAT(plan_model(config_of("olmoe"), {.settings = {"F=f32"}}).summary, HasSubstr(", f32,"));
}

TEST_F(Files, AConfigThatIsDenseUnknownOrAmbiguousIsCalledSo) {
  const auto plan = [&](const std::string& keys) {
    return plan_for_one_token(
        save(R"({"hidden_size": 64, "intermediate_size": 32, )" + keys + "}"));
  };
  const std::string experts = R"("num_experts": 4, "num_experts_per_tok": 2, "dtype": "float16", )";
  EXPECT_THAT(plan(experts + R"("model_type": "new_moe")").notes,
              ElementsAre(HasSubstr("'new_moe' is unknown")));
  EXPECT_THAT(plan_for_one_token(config_of("gpt_oss")).notes, ElementsAre(HasSubstr("no dtype")));
  for (const auto& [keys, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("model_type": "llama")", "a dense model (llama)"},
           {R"("model_type": "new_moe", "ffn_experts": 16)", "ffn_experts is 16, which"},
           {R"("name": "x")", "no model_type"},
           {R"("num_experts": 4)", "gives no num_experts_per_tok"},
           {R"("num_experts": 4, "num_experts_per_tok": 5)", "at most 4"},
           {experts + R"("num_local_experts": 8)", "both 8 and 4"},
           {experts + R"("torch_dtype": "bfloat16")", "the same as dtype"},
           {experts + R"("hidden_act": "unheard_of")", "unheard_of"},
           {experts + R"("routed_scaling_factor": "2,5")", "not a positive number"}}) {
    EXPECT_THAT(refusal([&] { plan(keys); }), HasSubstr(cause));
  }
}

}  // namespace
}  // namespace isobit::testing
