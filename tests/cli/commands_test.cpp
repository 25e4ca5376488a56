// The isobit command, run as a user runs it.

#include <gmock/gmock.h>

#include <filesystem>

#include "support/files.h"
#include "support/json.h"
#include "support/text.h"
#include "tests/common/process.h"
#include "tests/common/scratch.h"

namespace isobit::testing {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;

const std::string kSilu = "silu_and_mul --device cpu --set F=bf16 --set D=256";

std::string program() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../isobit";
}

class Commands : public ::testing::Test {
 protected:
  // A word that starts with @ is a path in the scratch folder.
  ProcessResult run(const std::string& line) const {
    std::vector<std::string> words{program()};
    for (const std::string_view word : split(line, ' ')) {
      words.emplace_back(word.starts_with('@') ? path(word.substr(1)) : word);
    }
    return run_process(words);
  }

  std::string output_of(const std::string& line) const {
    const ProcessResult result = run(line);
    EXPECT_EQ(result.status, 0) << line << "\n" << result.output;
    return result.output;
  }

  // What a model's plan says of itself comes first, on standard error.
  json json_of(const std::string& line) const {
    const std::string output = output_of(line + " --json");
    return parse_json(output.substr(output.find('{')), line);
  }

  std::string path(std::string_view name) const { return folder_.path() / name; }

  ScratchFolder folder_;
  ScopedVariable cache_{"ISOBIT_CACHE_DIR", folder_.path() / "cache"};
};

TEST_F(Commands, ListAndDoctorDescribeTheInstallation) {
  EXPECT_THAT(output_of("list"), HasSubstr("silu_and_mul<F>(x: F[dyn T, 2*D])"));
  EXPECT_GE(json_of("list")["kernels"].size(), 7);
  EXPECT_EQ(json_of("doctor")["devices"].back()["device"], "cpu");
  EXPECT_THAT(output_of("doctor"), HasSubstr(path("cache")));
}

TEST_F(Commands, CompileShowsEachStageWithNoGpu) {
  const std::string compile = "compile silu_and_mul --set F=bf16 --set D=256 ";
  EXPECT_THAT(output_of(compile + "--target sm_90a --emit ptx"), HasSubstr(".target sm_90"));
  EXPECT_THAT(output_of(compile + "--target host --emit llvm"), HasSubstr("define "));
  EXPECT_EQ(output_of(compile + "--target cpu --emit llvm"),
            output_of(compile + "--target host --emit llvm"));
  output_of(compile + "--target gfx942 --emit hsaco -o @out.hsaco");
  EXPECT_TRUE(read_file(path("out.hsaco"), 1 << 20).starts_with("\177ELF"));
}

TEST_F(Commands, TheQuickstartIsTunedOnceAndThenFoundInTheCache) {
  const std::string tune = "tune examples/quickstart.json --device cpu";
  const json first = json_of(tune)["results"];
  const json second = json_of(tune)["results"];
  ASSERT_EQ(first.size(), 8);
  for (size_t i = 0; i < first.size(); ++i) {
    EXPECT_EQ(first[i]["status"], "measured");
    EXPECT_GT(first[i]["bits_compared"], 0);
    EXPECT_EQ(second[i]["status"], "cached");
    EXPECT_EQ(second[i]["schedule"], first[i]["schedule"]);
  }
  EXPECT_THAT(output_of(tune), ::testing::ContainsRegex("time +of limit +gain +bits compared"));
}

TEST_F(Commands, OddSizesAndLayoutsAreExactOnTheHost) {
  EXPECT_THAT(output_of("check bench/workloads/exact_odd.json --device cpu --filter T=5/"),
              HasSubstr("12 checked"));
}

TEST_F(Commands, TheExampleKernelsAreExactOnTheHost) {
  EXPECT_THAT(output_of("check examples/kernels/workload.json --device cpu --all-schedules"),
              HasSubstr("3 checked"));
}

TEST_F(Commands, AProgressBarShowsOnATerminalAndNowhereElse) {
  const ScopedVariable terminal("TERM", "xterm");
  const std::string check = "check " + kSilu + " --set T=1,2";
  const ProcessResult shown =
      run_process({"script", "-qec", "'" + program() + "' " + check, "/dev/null"});
  EXPECT_THAT(shown.output, HasSubstr("\r[##########          ] 1/2"));
  EXPECT_EQ(output_of(check).find('\r'), std::string::npos);
}

TEST_F(Commands, AModelsEntriesAreHitsForANewProcessInEachDtype) {
  for (const std::string dtype : {"bfloat16", "float16", "float32"}) {
    write_file(path("config.json"), R"({"model_type": "mixtral", "num_local_experts": 4,
        "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 64,
        "torch_dtype": ")" + dtype + "\"}");
    output_of("tune --model @config.json --tp 2 --set T=4 --device cpu");
    const json again = json_of(
        "tune moe --device cpu --set E=4 --set S=2 --set H=64 --set I=32 --set T=3 "
        "--set expert=i32 --set F=" +
        dtype);
    EXPECT_EQ(again["results"][0]["status"], "cached") << dtype;
  }
}

TEST_F(Commands, ADryRunPrintsAWorkloadAndRunsNothing) {
  const std::string plan = "tune --model tests/tuner/models/gpt_oss.json --dry-run --device cpu";
  EXPECT_THAT(output_of(plan), HasSubstr("fused_experts/E=128/F=bf16/H=2880/I=2880/S=4/T=16384"));
  write_file(path("plan.json"), json_of(plan).dump());
  EXPECT_THAT(output_of("tune @plan.json --dry-run --device cpu"), HasSubstr("33 cases"));
  EXPECT_EQ(json_of("cache list")["entries"].size(), 0);
}

TEST_F(Commands, ModelsKernelsAndWorkloadsMix) {
  write_file(path("config.json"), R"({"model_type": "mixtral", "num_local_experts": 4,
      "num_experts_per_tok": 2, "hidden_size": 16, "intermediate_size": 16, "dtype": "float16"})");
  write_file(path("k.kern"), "kernel k(x: f32[dyn T]) -> (y: f32[T]) { y[t] = x[t] }");
  write_file(path("cases.json"), R"({"kernels": [{"kernel": "k.kern", "set": {"T": [1, 2]}}]})");
  const std::string inputs = " @k.kern --set T=1 --model @config.json @cases.json";
  EXPECT_THAT(output_of("check --device host" + inputs), HasSubstr("5 checked"));
  EXPECT_THAT(output_of("tune --dry-run --model tests/tuner/models/olmoe.json" + inputs),
              HasSubstr("8 cases"));
  EXPECT_EQ(json_of("bundle --target host -o @out" + inputs)["bundles"][0]["buckets"], 5);
  EXPECT_THAT(run("check @cases.json @cases.json --set T=1").output, HasSubstr("neither --set"));
}

TEST_F(Commands, ShardsTunedElsewhereMergeIntoTheCache) {
  const std::string tune = "tune " + kSilu + " --set T=1,2,4";
  {
    const ScopedVariable elsewhere("ISOBIT_CACHE_DIR", path("elsewhere"));
    EXPECT_THAT(output_of(tune + " --shard 1/2 --out @1.jsonl"), HasSubstr("2 tuned"));
    EXPECT_THAT(output_of(tune + " --shard 2/2 --out @2.jsonl"), HasSubstr("1 tuned"));
  }
  EXPECT_EQ(json_of("merge @2.jsonl @1.jsonl")["buckets"], 3);
  EXPECT_THAT(output_of(tune), HasSubstr("0 tuned, 3 found in the cache"));
  EXPECT_EQ(json_of("merge @elsewhere -o @all.jsonl")["buckets"], 3);

  // An output keeps its other buckets, be it the cache's own table.
  output_of(tune + " --shard 2/2 --out @1.jsonl");
  EXPECT_EQ(json_of("merge @1.jsonl")["buckets"], 3);
  output_of(tune + " --shard 2/2 --out " + matching_files(path("cache/tables"), "*.jsonl").at(0));
  EXPECT_EQ(json_of("merge @cache -o @kept.jsonl")["buckets"], 3);

  const ScopedVariable unusable("ISOBIT_CACHE_DIR", path("all.jsonl"));
  EXPECT_EQ(run("merge @1.jsonl").status, 3);
}

TEST_F(Commands, BenchWritesGoogleBenchmarkJson) {
  const std::string bench = "bench " + kSilu + " --set T=4 --repetitions 3 --commit abc --out @run";
  output_of(bench);
  const json first = parse_json(read_file(path("run"), 1 << 20), "run");
  EXPECT_EQ(first["context"]["commit"], "abc");
  EXPECT_THAT(first["context"]["sku"].get<std::string>(), ::testing::StartsWith("host-"));
  ASSERT_EQ(first["benchmarks"].size(), 3 + 3);
  const json& last = first["benchmarks"][2];
  EXPECT_EQ(last["name"], "silu_and_mul/D=256/F=bf16/T=4");
  EXPECT_EQ(last["repetition_index"], 2);
  EXPECT_EQ(last["bindings"]["T"], 4);
  EXPECT_GT(last["real_time"], 0);
  EXPECT_GT(last["floor_us"], 0);
  EXPECT_THAT(last["schedule"].get<std::string>(), HasSubstr("map"));
  EXPECT_EQ(first["benchmarks"][4]["aggregate_name"], "median");

  output_of(bench);
  const json second = parse_json(read_file(path("run"), 1 << 20), "run");
  EXPECT_EQ(last["output_hash"].get<std::string>().size(), 32);
  EXPECT_EQ(second["benchmarks"][0]["output_hash"], last["output_hash"]);
}

TEST_F(Commands, CacheVerifyFindsADamagedBinaryAndPruneRemovesIt) {
  output_of("check " + kSilu + " --set T=1 --in-process");
  output_of("cache verify");
  write_file(json_of("cache list")["entries"].at(0)["path"], "damaged");
  EXPECT_EQ(run("cache verify").status, 1);
  EXPECT_THAT(output_of("cache prune"), ::testing::ContainsRegex("Removed 1 file[^s]"));
  output_of("cache verify");
}

TEST_F(Commands, BadInputGivesStatus2AndNamesTheCause) {
  write_file(path("bad.kern"), "kernel k(x: f32[N]) -> (y: f32[N]) {\n  y[n] = z[n]\n}\n");
  write_file(path("bad.json"), R"({"kernels": [{"kernel": "pad", "set": {"Q": 1}}]})");
  write_file(path("config.json"), "{}");
  write_file(path("table"), "{\"format\":\"isobit-table\",\"version\":1}\n{}\n");
  const std::string sized = kSilu + " --set T=1";
  for (const auto& [line, cause] : std::vector<std::pair<std::string, std::string>>{
           {"check @bad.kern --set N=4", "bad.kern:2"},
           {"check @bad.json", "entry 1: pad has no size or type 'Q'"},
           {"check @absent.json", "absent.json"},
           {"check sillu", "sillu"},
           {"check " + kSilu, "T"},
           {"check " + kSilu + " --set T=4,096", "write 4096"},
           {"check " + sized + " --set T=2", "T is set twice"},
           {"check " + sized + " --schedule wgmma", "not a legal schedule"},
           {"check " + sized + " --schedule map --all-schedules", "not both"},
           {"check " + sized + " --device tpu", "'tpu' is not a device"},
           {"check " + sized + " --filter moe", "matches no case"},
           {"tune " + kSilu + " --set T=0", "nothing to time"},
           {"tune " + sized + " --shard 0/2", "I from 1 to N"},
           {"tune " + sized + " --budget soon", "--budget is 'soon'"},
           {"tune " + sized + " --tp 2", "need --model"},
           {"tune @.", "use --model"},
           {"tune", "one of a kernel"},
           {"bench " + sized + " --out @absent/run.json", "can't be written"},
           {"compile silu_and_mul --set F=f16 --set D=8 --target sm_12", "'sm_12' is not a target"},
           {"merge @bad.json", "bad.json"},
           {"compare @table @table", "table is a table, not a run"},
           {"check @table", "table is a table, not a workload"},
           {"cache empty", "list, verify or prune"},
           {"frobnicate", "frobnicate"}}) {
    const ProcessResult result = run(line);
    EXPECT_EQ(result.status, 2) << line;
    EXPECT_THAT(result.output, HasSubstr(cause)) << line;
  }
}

TEST_F(Commands, AnOutputNeverReplacesTheInput) {
  for (const std::string name : {"config.json", "cases.json", "k.kern"}) {
    write_file(path(name), R"({"kernels": [{"kernel": "silu_and_mul", "set": {"F": "f16",
        "D": 8, "T": 1}}]})");
  }
  for (const std::string line :
       {"bench @cases.json -o @cases.json", "tune @cases.json -o @./cases.json",
        "bundle --model @. -o @config.json", "compile @k.kern:k -o @k.kern"}) {
    const ProcessResult result = run(line);
    EXPECT_EQ(result.status, 2) << line;
    EXPECT_THAT(result.output, HasSubstr("which this command reads")) << line;
  }
}

TEST_F(Commands, AnOutputNeverReplacesAnotherKindOfFile) {
  const std::string kernel = "kernel k(x: f32[4]) -> (y: f32[4]) { y[i] = x[i] }";
  const std::string table = "# Monday\n{\"format\":\"isobit-table\",\"version\":1}\n";
  write_file(path("k.kern"), kernel);
  write_file(path("table"), table);
  write_file(path("cases.json"), R"({"kernels": [{"kernel": "k.kern"}]})");
  for (const std::string line : {"bundle @cases.json -o @k.kern", "bench @cases.json -o @k.kern",
                                 "tune @cases.json -o @k.kern", "bundle @cases.json -o @table",
                                 "bench @cases.json -o @table", "compile @k.kern -o @table"}) {
    const ProcessResult result = run(line);
    EXPECT_EQ(result.status, 2) << line;
    EXPECT_THAT(result.output, HasSubstr("would be lost")) << line;
  }
  EXPECT_EQ(read_file(path("k.kern"), 1000), kernel);
  EXPECT_EQ(read_file(path("table"), 1000), table);
}

TEST_F(Commands, AFileFromANewerIsobitIsNamedAndLeftUntouched) {
  const std::string subject = "silu_and_mul --set F=f16 --set D=8 --set T=1 --device cpu";
  write_file(path("old.jsonl"), R"({"format":"isobit-table","version":1})");
  const std::string table = "{\"format\":\"isobit-table\",\"version\":2}\n{\"new\":1}\n";
  for (const auto& [line, newer] : std::map<std::string, std::string>{
           {"tune " + subject, table},
           {"merge @old.jsonl", table},
           {"bench " + subject, "{\"benchmarks\": [],\n\"context\": {\"isobit_format\": 2}}"},
           {"bundle silu_and_mul --set F=f16 --set D=8 --set T=1", "isobit-bundle 2\n\xff"},
           {"compile silu_and_mul --set F=f16 --set D=8", "{\"version\": 2,\n\"kernels\": []}"}}) {
    write_file(path("newer"), newer);
    const ProcessResult result = run(line + " -o @newer");
    EXPECT_EQ(result.status, 2) << line;
    EXPECT_THAT(result.output, ::testing::ContainsRegex("newer is an isobit .* of version 2"));
    EXPECT_EQ(read_file(path("newer"), 1 << 20), newer) << line;
  }
}

TEST_F(Commands, InputPastAStatedLimitIsRefusedWithThatLimit) {
  const auto expect_refusal = [&](const std::string& line, int64_t limit) {
    const ProcessResult result = run(line);
    EXPECT_EQ(result.status, 2) << line << result.output;
    EXPECT_THAT(result.output, HasSubstr(" " + std::to_string(limit))) << line;
  };
  const auto expect_file_limit = [&](const std::string& line, int64_t mebibytes) {
    write_file(path("large"), "");
    std::filesystem::resize_file(path("large"), (mebibytes << 20) + 1);
    expect_refusal(line, mebibytes << 20);
  };
  expect_file_limit("compile @large", 4);
  expect_file_limit("tune --model @large", 16);
  expect_file_limit("check @large", 64);
  expect_file_limit("merge @large", 256);
  expect_file_limit("compare @large @large", 256);

  write_file(path("deep.json"), std::string(65, '[') + std::string(65, ']'));
  expect_refusal("check @deep.json", 64);
  std::string sizes = "1";
  for (int size = 2; size <= 317; ++size) sizes += "," + std::to_string(size);
  expect_refusal("check silu_and_mul --set F=f16 --set T=" + sizes + " --set D=" + sizes, 100'000);
  write_file(path("k.kern"),
             "kernel k(x: u8[dyn A, dyn B, dyn C, dyn D]) -> (y: u8[A]) { y[a] = u8(0) }");
  expect_refusal("bundle @k.kern --set A=512 --set B=512 --set C=512 --set D=512 -o @out", 8192);

  const ScopedVariable bundle("ISOBIT_BUNDLE", path("large"));
  expect_file_limit("compile silu_and_mul --set F=f16 --set D=8", 4096);
}

TEST_F(Commands, AMissingDeviceOrTooLittleMemoryGivesStatus3) {
  EXPECT_EQ(run("check silu_and_mul --set F=f16 --set D=8 --set T=1 --device cuda:999").status, 3);
  const ProcessResult result = run("check " + kSilu + " --set T=100000000000,1");
  EXPECT_EQ(result.status, 3);
  EXPECT_THAT(result.output, ::testing::AllOf(HasSubstr("MiB"), HasSubstr("1 checked, 1 failed")));
}

}  // namespace
}  // namespace isobit::testing
