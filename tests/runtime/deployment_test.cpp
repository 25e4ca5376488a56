// Which schedule and which binary a call gets: tables, the disk cache, bundles and the call logs.

#include <sys/resource.h>

#include <csignal>
#include <set>

#include "cache/bundle.h"
#include "isobit/bundle.h"
#include "runtime/calls/schedule_choice.h"
#include "runtime/devices/backend.h"
#include "runtime/loading/pipeline.h"
#include "support/files.h"
#include "tests/common/failure.h"
#include "tests/common/forked.h"
#include "tests/common/process.h"
#include "tests/common/trial.h"
#include "tests/runtime/rig.h"

namespace isobit::testing {
namespace {

using ::testing::ElementsAre;
using Sizes = std::vector<int64_t>;

runtime::Device& host() { return runtime::open_device({}); }

class Tables : public WithCache {
 protected:
  static runtime::Specialization specialize(const Kernel& kernel, const Bindings& bindings,
                                            std::span<const TensorView> views = {}) {
    return runtime::specialize(runtime::definition_of(kernel), bindings, find_target("sm_80"),
                               views);
  }

  std::string_view origin_at(int64_t tokens) const {
    return runtime::choose_schedule(activation_, Sizes{tokens}).origin;
  }

  void store(int64_t tokens, const std::string& schedule) const {
    cache::TableEntry entry = runtime::table_entry(activation_, Sizes{tokens});
    entry.schedule = schedule;
    cache::store_in_user_table({entry});
  }

  runtime::Specialization activation_ =
      specialize(Kernel::load("silu_and_mul"), bf16({{"D", 4000}}));
};

TEST_F(Tables, KeysIgnoreNamesCommentsAndIndexWidthsButNothingElse) {
  const auto key = [](const std::string& name, const std::string& body, Bindings bindings,
                      std::span<const TensorView> views = {}) {
    const Kernel kernel = Kernel::from_source(
        "kernel " + name + "<F>(row: index[dyn M], x: F[8, K]) -> (y: F[M, K]) {\n" + body + "\n}");
    bindings.sizes.emplace("K", 64);
    bindings.dtypes.emplace("F", DType::BF16);
    return runtime::table_entry(specialize(kernel, bindings, views), Sizes{100}).key;
  };
  const std::string copy = "y[m, k] = x[row[m], k]";
  const cache::TableKey usual = key("a", copy, {});
  EXPECT_EQ(usual.sku, "sm_80-108");
  EXPECT_THAT(usual.bucket, ElementsAre(128));
  EXPECT_EQ(key("b", copy + "  # a comment", {}), usual);
  EXPECT_EQ(key("a", copy, {.dtypes = {{"row", DType::I32}}}), usual);
  EXPECT_NE(key("a", "y[m, k] = x[row[m] + 1, k]", {}), usual);
  EXPECT_NE(key("a", copy, {.sizes = {{"K", 128}}}), usual);
  EXPECT_NE(key("a", copy, {.dtypes = {{"F", DType::F16}}}), usual);
  const std::array misaligned{
      TensorView::compact(reinterpret_cast<void*>(8), DType::I64, Sizes{100})};
  EXPECT_NE(key("a", copy, {}, misaligned), usual);
}

TEST_F(Tables, AnEntryServesItsBucketAndItsNeighboursOnly) {
  EXPECT_EQ(origin_at(8), "default");
  store(8, to_string(codegen::default_schedule(activation_.problem, Sizes{8})));
  EXPECT_TRUE(runtime::choose_schedule(activation_, Sizes{5}).exact);
  EXPECT_FALSE(runtime::choose_schedule(activation_, Sizes{16}).exact);
  EXPECT_EQ(origin_at(16), "tuned");
  EXPECT_EQ(origin_at(17), "default");
  EXPECT_EQ(origin_at(4096), "default");
}

TEST_F(Tables, AnEntryThatIsNotLegalIsPassedOver) {
  for (const char* schedule : {"wgmma", "map threads=-5", "map | map", "map threads", ""}) {
    store(8, schedule);
    EXPECT_EQ(origin_at(8), "default") << schedule;
  }
}

TEST_F(Tables, AProductKeepsItsScheduleWhenItsWeightsAreNoLongerStored) {
  const Kernel kernel = Kernel::from_source(
      "kernel int8<F>(x: F[dyn T, K], w: i8[N, K], s: f32[N]) -> (y: F[T, N]) {"
      "  y[t, n] = F(dot(k: x[t, k], F(w[n, k] * s[n]))) }");
  activation_ = specialize(kernel, bf16({{"N", 64}, {"K", 256}}));
  store(8, "map threads=128 vector=8 | mma rows=4 waves=4 depth=128");
  const runtime::ScheduleChoice choice = runtime::choose_schedule(activation_, Sizes{8});
  EXPECT_EQ(choice.origin, "tuned");
  EXPECT_EQ(choice.schedule, codegen::parse_schedule("mma rows=4 waves=4 depth=128"));
}

TEST_F(Tables, AWarmKernelTakesUpANewEntry) {
  Rig rig(host(), "silu_and_mul", bf16({{"T", 64}, {"D", 4000}}));
  const CallPlan before = rig.kernel().prepare(rig.arguments());
  activation_ =
      runtime::specialize(runtime::definition_of(rig.kernel()), before.bindings, host().target());
  const auto last = to_string(codegen::stage_schedules(activation_.problem, 0, Sizes{64}).back());
  ASSERT_NE(last, before.schedule);
  store(64, last);
  EXPECT_EQ(rig.kernel().prepare(rig.arguments()).schedule, last);
  rig.expect_exact();
}

// What a call like the entry's gets; nothing if the entry is for other text than a shipped
// kernel's.
std::optional<runtime::ScheduleChoice> shipped_choice(const cache::TableEntry& entry) {
  try {
    const auto specialization =
        runtime::specialize(parse_kernel(entry.kernel), parse_bindings(entry.bindings),
                            runtime::parse_sku(entry.key.sku));
    if (runtime::table_entry(specialization, entry.key.bucket).key != entry.key)
      return std::nullopt;
    return runtime::choose_schedule(specialization, entry.key.bucket);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A change to the prelude, to a shipped kernel or to a route's knobs can strand a table's entries.
TEST_F(Tables, TheShippedOnesStillServeTheShippedKernels) {
  const std::vector<std::string> files = matching_files("tuner/tables", "*.jsonl");
  ASSERT_FALSE(files.empty());
  for (const std::string& file : files) {
    const cache::Table table = cache::Table::read(file);
    int served = 0;
    for (const auto& [key, entry] : table.entries()) {
      const auto choice = shipped_choice(entry);
      // Python prints its own variants of the copies and activations, but not of the MoE layer.
      EXPECT_TRUE(choice || !entry.kernel.starts_with("moe"))
          << "tune " << entry.bindings << " again";
      if (!choice) continue;
      ++served;
      EXPECT_EQ(choice->origin, "shipped") << entry.bindings;
      EXPECT_EQ(to_string(choice->schedule), entry.schedule) << entry.bindings;
    }
    EXPECT_GT(served, 0) << "tune " << file << " again";
  }
}

TEST_F(Tables, MissesAreLoggedAsAWorkload) {
  const ScopedVariable misses("ISOBIT_MISS_LOG", path("misses.jsonl"));
  const ScopedVariable calls("ISOBIT_CALL_LOG", path("calls.jsonl"));
  const Kernel shipped = Kernel::load("silu_and_mul");
  activation_ =
      runtime::specialize(runtime::definition_of(shipped), bf16({{"D", 8}}), host().target());
  store(64, to_string(codegen::default_schedule(activation_.problem, Sizes{64})));
  for (const int64_t tokens : {3, 4, 3, 64}) {
    Rig(host(), shipped, bf16({{"T", tokens}, {"D", 8}})).expect_exact();
  }
  const Kernel own = Kernel::from_source(
      "# \"Quoted\"\nkernel own<F>(x: F[dyn T, D]) -> (y: F[T, D]) { y[t, d] = x[t, d] }");
  Rig(host(), own, bf16({{"T", 2}, {"D", 8}})).place("x", {9, 1}, 1).expect_exact();

  const Workload missed = read_workload(path("misses.jsonl"), DeviceKind::Cpu);
  ASSERT_EQ(missed.size(), 2);
  EXPECT_EQ(missed[0].bindings, bf16({{"T", 3}, {"D", 8}}));
  EXPECT_EQ(missed[1].kernel.source(), own.source());
  EXPECT_THAT(missed[1].placements.at("x").strides, ElementsAre(9, 1));
  EXPECT_EQ(missed[1].placements.at("x").offset, 1);
  EXPECT_EQ(read_workload(path("calls.jsonl"), DeviceKind::Cpu).size(), 3);
}

class Logs : public WithCache {
 protected:
  static void log_a_call(const std::string& log) {
    const ScopedVariable calls("ISOBIT_CALL_LOG", log);
    Rig(host(), "silu_and_mul", bf16({{"T", 3}, {"D", 8}})).expect_exact();
  }
};

TEST_F(Logs, LeaveAnyOtherFileUntouchedAndSaySo) {
  int count = 0;
  for (const std::string& text : std::vector<std::string>{
           "{\"version\":2}\n", "{\"version\": 1, \"kernels\": []}\n", "{\n\"version\": 1}\n",
           cache::Table().text(), "isobit-bundle 1\n\xff", "# A kernel.\nkernel",
           std::string("\xff\xfe{\0", 4)}) {
    const std::string file = path(std::to_string(++count).c_str());
    write_file(file, text);
    ::testing::internal::CaptureStderr();
    log_a_call(file);
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), ::testing::HasSubstr(file));
    EXPECT_EQ(read_file(file, 1000), text);
  }
}

TEST_F(Logs, GoOnAfterAnEditOrALineThatWasCutShort) {
  for (const char* text : {"", "\xef\xbb\xbf# Monday\r\n{\"version\": 1}\r\n", "{\"version\":1}",
                           "{\"version\":1}\n{\"kernel\":\"si"}) {
    write_file(path("log"), text);
    log_a_call(path("log"));
    EXPECT_EQ(read_workload(path("log"), DeviceKind::Cpu).size(), 1) << text;
  }
}

TEST_F(Logs, KeepNoPartOfALineThatTheDiskRefuses) {
  log_a_call(path("log"));
  const std::string before = read_file(path("log"), 1000);
  const auto log_to_full_disk = [&] {
    const rlimit limit{before.size() + 20, before.size() + 20};
    std::signal(SIGXFSZ, SIG_IGN);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    log_a_call(path("log"));
  };
  EXPECT_TRUE(Forked(log_to_full_disk).passes());
  EXPECT_EQ(read_file(path("log"), 1000), before);
}

TEST_F(Logs, StayInPlaceWhenTheProcessChangesFolder) {
  namespace fs = std::filesystem;
  const fs::path first = fs::current_path();
  const std::string log = fs::relative(path("log"));
  fs::create_directories(path("a/b/c/d/e/f/g/h"));
  fs::current_path(path("a/b/c/d/e/f/g/h"));
  log_a_call(log);
  fs::current_path(first);
  EXPECT_TRUE(fs::exists(path("log")));
}

class DiskCache : public WithCache {
 protected:
  // A device of its own has nothing in memory, as in a new process.
  static int64_t compiles_for(const codegen::Executable& executable) {
    const int64_t before = counter("compiles");
    const auto device = runtime::host_backend().open(0);
    const runtime::Pipeline pipeline(*device, executable);
    return counter("compiles") - before;
  }

  static codegen::Executable lower(const std::string& value, const std::string& functions) {
    const auto kernel = language::parse(
        {"<source>",
         functions + " kernel k(x: f32[4]) -> (y: f32[4]) { y[n] = f32(" + value + ") }"})[0];
    const codegen::Problem problem = runtime::specialize(kernel, {}, host().target()).problem;
    return codegen::lower(problem, codegen::default_schedule(problem, {}));
  }
};

TEST_F(DiskCache, AChangeToTheSourceAFunctionFlagsOrCompilerIsAMiss) {
  const std::string functions = "fn f(x) = x + 1";
  const codegen::Executable usual = lower("f(x[n])", functions);
  EXPECT_EQ(compiles_for(usual), 1);
  const int64_t hits = counter("disk_hits");
  EXPECT_EQ(compiles_for(usual), 0);
  EXPECT_EQ(counter("disk_hits"), hits + 1);

  EXPECT_EQ(compiles_for(lower("f(-x[n])", functions)), 1);
  EXPECT_EQ(compiles_for(lower("f(x[n])", "fn f(x) = x + 2")), 1);
  codegen::Executable changed = usual;
  changed.steps[0].unit.identity += " --a-flag";
  EXPECT_EQ(compiles_for(changed), 1);
  changed = usual;
  changed.steps[0].unit.compiler_version = [] { return "newer"; };
  EXPECT_EQ(compiles_for(changed), 1);
}

TEST_F(DiskCache, AChangeToATemplateIsAnotherBuild) {
  const auto build_id = [&](const char* text) {
    write_file(path("loop.cuh"), text);
    const ProcessResult result =
        run_process({"cmake", "-DSOURCES=" + path("loop.cuh"), "-DOUTPUT=" + path("id"), "-P",
                     "cmake/BuildId.cmake"});
    EXPECT_EQ(result.status, 0) << result.output;
    return read_file(path("id"), 1000);
  };
  EXPECT_EQ(build_id("one"), build_id("one"));
  EXPECT_NE(build_id("one"), build_id("two"));
}

TEST_F(DiskCache, ServesAProcessThatMayNotCompile) {
  const codegen::Executable executable = lower("x[n] * 3", "");
  const auto load = [&] {
    const ScopedVariable forbidden("ISOBIT_NO_COMPILE", "1");
    return compiles_for(executable);
  };
  EXPECT_THAT(load, fails_with(ErrorKind::Environment, "ISOBIT_NO_COMPILE"));
  EXPECT_EQ(compiles_for(executable), 1);
  EXPECT_EQ(load(), 0);
}

class Bundles : public WithCache {
 protected:
  static Bindings moe_sizes(int64_t tokens, int64_t hidden) {
    return bf16({{"T", tokens}, {"S", 2}, {"E", 4}, {"H", hidden}, {"I", 16}});
  }

  BundleSummary pack(const Case& item) const {
    return write_bundle(path("bundle"), {item}, std::array{std::string("host")});
  }
};

TEST_F(Bundles, ServeEverySizeUpToTheirsWithNoCompilerHomeOrPath) {
  const BundleSummary summary = pack({Kernel::load("moe"), moe_sizes(8, 24)});
  EXPECT_EQ(summary.buckets, 4);
  const ScopedVariable variables[] = {{"ISOBIT_BUNDLE", path("bundle")},
                                      {"ISOBIT_NO_COMPILE", "1"},
                                      {"ISOBIT_CACHE_DIR", std::nullopt},
                                      {"XDG_CACHE_HOME", std::nullopt},
                                      {"HOME", std::nullopt},
                                      {"PATH", ""}};
  const int64_t compiles = counter("compiles");
  const int64_t hits = counter("bundle_hits");
  const int64_t misses = counter("table_misses");
  for (const int64_t tokens : {1, 3, 8}) {
    Bindings sizes = moe_sizes(tokens, 24);
    sizes.dtypes["expert"] = tokens == 3 ? DType::I32 : DType::I64;
    Rig rig(host(), "moe", sizes);
    // Rows that are better aligned than compact ones.
    rig.place("weight", {4, 1}).expect_exact();
    EXPECT_EQ(rig.kernel().prepare(rig.arguments()).origin, "bundle");
  }
  EXPECT_EQ(counter("compiles"), compiles);
  EXPECT_GT(counter("bundle_hits"), hits);
  EXPECT_EQ(counter("table_misses"), misses + 3);
  EXPECT_THAT([] { Rig(host(), "moe", moe_sizes(1, 40)).expect_exact(); },
              fails_with(ErrorKind::Environment, "H=40"));
}

TEST_F(Bundles, ServeEveryMixOfIndexWidths) {
  const auto sum_with = [](const std::string& more) {
    return Kernel::from_source("kernel mixed(a: index[4], b: index[4]" + more +
                               ") -> (y: i64[4]) { y[i] = a[i] + b[i] }");
  };
  std::string seven;
  for (const char name : std::string("cdefghj")) seven += std::string(", ") + name + ": index[4]";
  EXPECT_THAT([&] { pack({sum_with(seven)}); }, fails_with(ErrorKind::Argument, "more than 8"));
  EXPECT_EQ(pack({sum_with(""), {.dtypes = {{"a", DType::I32}}}}).binaries, 2);
  pack({sum_with("")});
  const ScopedVariable variables[] = {{"ISOBIT_BUNDLE", path("bundle")},
                                      {"ISOBIT_NO_COMPILE", "1"}};
  for (const DType a : {DType::I32, DType::I64}) {
    for (const DType b : {DType::I32, DType::I64}) {
      Rig(host(), sum_with(""), {.dtypes = {{"a", a}, {"b", b}}}).expect_exact();
    }
  }
}

TEST_F(Bundles, CarryTunedSchedulesToAMachineWithNoTables) {
  Rig rig(host(), "silu_and_mul", bf16({{"T", 2}, {"D", 3000}}));
  const auto specialization = runtime::specialize(runtime::definition_of(rig.kernel()),
                                                  bf16({{"D", 3000}}), host().target());
  cache::TableEntry entry = runtime::table_entry(specialization, Sizes{2});
  entry.schedule = to_string(codegen::stage_schedules(specialization.problem, 0, Sizes{2}).back());
  entry.microseconds = 1;
  cache::store_in_user_table({entry});
  // Once for the SKU, and once for the architecture.
  EXPECT_EQ(pack({rig.kernel(), bf16({{"T", 2}, {"D", 3000}})}).tuned_buckets, 2);

  const ScopedVariable variables[] = {{"ISOBIT_BUNDLE", path("bundle")},
                                      {"ISOBIT_NO_COMPILE", "1"},
                                      {"ISOBIT_CACHE_DIR", path("elsewhere")}};
  EXPECT_EQ(rig.kernel().prepare(rig.arguments()).schedule, entry.schedule);
  rig.expect_exact();
}

TEST_F(Bundles, AreMadeByTheCommandForSeveralTargets) {
  const auto bundle = [&](const std::vector<std::string>& options) {
    std::vector<std::string> words{ISOBIT_COMMAND, "bundle", "silu_and_mul", "--set",       "F=f16",
                                   "--set",        "T=2",    "-o",           path("bundle")};
    words.insert(words.end(), options.begin(), options.end());
    return run_process(words);
  };
  EXPECT_EQ(bundle({"--target", "sm_80"}).status, 2) << "D is not set";
  EXPECT_EQ(bundle({"--set", "D=64", "--target", "sm_1"}).status, 2);
  const ProcessResult made = bundle({"--set", "D=64", "--target", "sm_80,gfx942"});
  ASSERT_EQ(made.status, 0) << made.output;
  std::set<std::string> targets;
  for (const auto& [key, binary] : cache::Bundle::read(path("bundle")).binaries) {
    targets.insert(binary.label.substr(binary.label.find(' ') + 1));
  }
  EXPECT_THAT(targets, ElementsAre("gfx942", "sm_80"));
}

TEST_F(Bundles, ThatAreDamagedNewerOrOfAnotherBuildAreRefusedByName) {
  const Bindings sizes = bf16({{"T", 1}, {"D", 777}});
  pack({Kernel::load("silu_and_mul"), sizes});
  const std::string sound = read_file(path("bundle"), 1 << 20);
  cache::Bundle foreign = cache::Bundle::read(path("bundle"));
  foreign.build = "0.0.1";
  const ScopedVariable forbidden("ISOBIT_NO_COMPILE", "1");
  const auto expect_refusal = [&](const char* name, const std::string& bytes, ErrorKind kind,
                                  const char* words) {
    write_file(path(name), bytes);
    const ScopedVariable bundle("ISOBIT_BUNDLE", path(name));
    EXPECT_THAT([&] { Rig(host(), "silu_and_mul", sizes).expect_exact(); },
                fails_with(kind, words));
  };
  expect_refusal("cut", sound.substr(0, sound.size() / 2), ErrorKind::Argument, "cut is damaged");
  expect_refusal("text", "hello", ErrorKind::Argument, "text is not an isobit bundle");
  expect_refusal("newer", "isobit-bundle 2\n", ErrorKind::Argument, "version 2, from a newer");
  expect_refusal("foreign", foreign.bytes(), ErrorKind::Environment, "made by isobit 0.0.1");
}

}  // namespace
}  // namespace isobit::testing
