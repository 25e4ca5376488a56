// The regression gate: reading runs, verdicts, and the Markdown.
#include <gmock/gmock.h>

#include "dashboard/history.h"
#include "isobit/dashboard.h"
#include "isobit/error.h"
#include "support/files.h"
#include "support/json.h"
#include "tests/common/scratch.h"

namespace isobit {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

json run_of(const std::vector<double>& times, const json& extra = json::object()) {
  json run{{"context", {{"isobit_format", 1}, {"sku", "H100"}}}};
  for (const double time : times) {
    json entry{{"name", "k/T=1"}, {"real_time", time}, {"time_unit", "us"}, {"output_hash", "aa"}};
    entry.update(extra);
    run["benchmarks"].push_back(entry);
  }
  return run;
}

const json kSteady = run_of({100, 100.1, 99.9, 100, 100.2});

class Compare : public ::testing::Test {
 protected:
  Comparison compare_text(const std::string& before, const std::string& after,
                          const CompareOptions& options = {}) {
    write_file(folder_.path() / "old.json", before);
    write_file(folder_.path() / "new.json", after);
    return compare_runs(folder_.path() / "old.json", folder_.path() / "new.json", options);
  }

  Comparison compare(const json& before, const json& after, const CompareOptions& options = {}) {
    return compare_text(json_text(before), json_text(after), options);
  }

  Verdict verdict(const json& before, const json& after, const CompareOptions& options = {}) {
    return compare(before, after, options).rows.at(0).verdict;
  }

  // The two that were last compared, as a report reads them.
  std::vector<dashboard::Run> last_runs() const {
    return dashboard::read_runs(
        std::array<std::string, 2>{folder_.path() / "old.json", folder_.path() / "new.json"});
  }

 private:
  testing::ScratchFolder folder_;
};

TEST_F(Compare, AChangeMustPassTheThresholdAndTheNoise) {
  EXPECT_EQ(verdict(kSteady, run_of({102, 102, 102})), Verdict::Unchanged);
  EXPECT_EQ(verdict(kSteady, run_of({102, 102, 102}), {.threshold = 0.01}), Verdict::Slower);
  EXPECT_EQ(verdict(kSteady, run_of({105, 105, 105})), Verdict::Slower);
  EXPECT_EQ(verdict(kSteady, run_of({95, 105, 115})), Verdict::Unchanged);
  EXPECT_EQ(verdict(kSteady, run_of({95, 95, 95})), Verdict::Faster);
  EXPECT_FALSE(compare(kSteady, run_of({95, 95, 95})).regressed());
}

TEST_F(Compare, AnOutlierNeitherRaisesNorHidesAnAlarm) {
  EXPECT_EQ(verdict(kSteady, run_of({100, 100, 900, 100, 100})), Verdict::Unchanged);
  EXPECT_EQ(verdict(kSteady, run_of({105, 105, 900, 105, 105})), Verdict::Slower);
}

TEST_F(Compare, OneRepetitionGetsAWideMarginAndAWarning) {
  EXPECT_EQ(verdict(run_of({100}), run_of({108})), Verdict::Unchanged);
  const Comparison comparison = compare(run_of({100}), run_of({115}));
  EXPECT_TRUE(comparison.regressed());
  EXPECT_THAT(comparison.warnings, ElementsAre(HasSubstr("fewer than 3 repetitions")));
}

TEST_F(Compare, AnEditedKernelIsFollowedWhereThatIsUnambiguous) {
  const auto run_with = [](const std::string& hashes) {
    json run = kSteady;
    for (const char hash : hashes) {
      const json extra{{"name", std::string("k/T=2/@") + hash},
                       {"output_hash", std::string(1, hash)}};
      run["benchmarks"].push_back(run_of({1}, extra)["benchmarks"][0]);
    }
    return run;
  };
  EXPECT_FALSE(compare(run_with("ab"), run_with("ba")).regressed());
  EXPECT_EQ(verdict(run_with("ab"), run_with("ac")), Verdict::BitsChanged);
  EXPECT_FALSE(compare(run_with("ab"), run_with("c")).regressed());

  const auto series = [](const std::string& hashes) {
    std::vector<dashboard::Run> runs;
    for (const char hash : hashes) runs.push_back({.results = {{std::string("k/@") + hash}}});
    return dashboard::series_of(runs, {}).size();
  };
  EXPECT_EQ(series("aabc"), 1);
  EXPECT_EQ(series("abab"), 2);
}

TEST_F(Compare, ChangedBitsFailEvenWhenFaster) {
  EXPECT_EQ(verdict(kSteady, run_of({50, 50, 50}, {{"output_hash", "ab"}})), Verdict::BitsChanged);
  json unstable = kSteady;
  unstable["benchmarks"][3]["output_hash"] = "ab";
  EXPECT_EQ(verdict(kSteady, unstable), Verdict::Failed);
  EXPECT_THAT(compare(kSteady, run_of({100, 100, 100}, {{"output_hash", nullptr}})).warnings,
              ElementsAre(HasSubstr("Bits were not compared")));
}

TEST_F(Compare, AnErrorFailsTheGateUntilItIsFixed) {
  const json broken = run_of({0}, {{"error_occurred", true}, {"error_message", "3 bits differ"}});
  EXPECT_THAT(to_markdown(compare(kSteady, broken)), HasSubstr("3 bits differ"));
  EXPECT_TRUE(compare(broken, broken).regressed());
  EXPECT_EQ(verdict(broken, kSteady), Verdict::Fixed);
}

TEST_F(Compare, ListsAddedAndRemovedBenchmarksWithoutFailing) {
  json before = kSteady;
  json after = kSteady;
  before["benchmarks"][0]["name"] = "gone";
  after["benchmarks"][0]["name"] = "new";
  const Comparison comparison = compare(before, after);
  EXPECT_FALSE(comparison.regressed());
  EXPECT_THAT(to_markdown(comparison), HasSubstr("1 added, 1 removed, 1 unchanged"));
  EXPECT_THAT([&] { compare(kSteady, run_of({1}, {{"name", "other"}})); },
              ThrowsMessage<Error>(HasSubstr("no benchmark in common")));
}

TEST_F(Compare, SaysWhenTheSkusDiffer) {
  json other = kSteady;
  other["context"]["sku"] = "A100";
  EXPECT_THAT(compare(kSteady, kSteady).warnings, IsEmpty());
  EXPECT_THAT(to_markdown(compare(kSteady, other)), HasSubstr("different SKUs"));
}

TEST_F(Compare, SaysWhenTheDevicesOfOneSkuDifferAndKeepsTheirHistoriesApart) {
  json h200 = kSteady;
  json h100 = run_of({130, 130, 130});
  h200["context"].update({{"sku", "sm_90a-132"}, {"device", "NVIDIA H200"}});
  h100["context"].update({{"sku", "sm_90a-132"}, {"device", "NVIDIA H100"}});
  EXPECT_THAT(compare(h200, h200).warnings, IsEmpty());
  EXPECT_THAT(to_markdown(compare(h200, h100)),
              ::testing::AllOf(HasSubstr("different devices"), HasSubstr("`NVIDIA H200`")));
  const std::vector<dashboard::Run> runs = last_runs();
  const std::vector<dashboard::Series> series = dashboard::series_of(runs, {});
  ASSERT_EQ(series.size(), 2);
  EXPECT_FALSE(series[0].regression);
}

TEST_F(Compare, TheVerdictNeedsNoDate) {
  for (const char* date : {"12/01/19 12:19:38", "01-12-19 12:19:38", "yesterday"}) {
    json dated = kSteady;
    dated["context"]["date"] = date;
    EXPECT_EQ(verdict(dated, run_of({200, 200, 200})), Verdict::Slower);
    EXPECT_FALSE(last_runs().at(0).seconds) << date;
  }
}

// As Google Benchmark wrote them before 1.5, with no `run_type`.
json old_run(const std::vector<std::pair<std::string, double>>& entries) {
  json run;
  for (const auto& [name, time] : entries) {
    run["benchmarks"].push_back({{"name", name}, {"iterations", 9}, {"real_time", time}});
  }
  run["benchmarks"].push_back({{"name", "b_BigO"}, {"real_coefficient", 2}, {"big_o", "N"}});
  run["benchmarks"].push_back({{"name", "b_RMS"}, {"rms", 0.1}});
  return run;
}

TEST_F(Compare, TheAggregatesOfOldFilesAreNoBenchmarks) {
  const auto repeated = [](double spread) {
    return old_run({{"b", 100 - spread},
                    {"b", 100},
                    {"b", 100 + spread},
                    {"b_mean", 100},
                    {"b_stddev", spread},
                    {"b_max", 100 + spread}});
  };
  const Comparison noisier = compare(repeated(1), repeated(20));
  EXPECT_FALSE(noisier.regressed());
  EXPECT_EQ(noisier.rows.size(), 1);

  const json summary = old_run({{"b_mean", 200}, {"b_median", 100}, {"b_stddev", 50}});
  EXPECT_EQ(verdict(repeated(1), summary), Verdict::Unchanged);
  EXPECT_EQ(verdict(summary, old_run({{"b_mean", 200}, {"b_stddev", 1}})), Verdict::Slower);
  // Nothing here was repeated, so these are what their authors called them.
  const auto named = [](double time) {
    return old_run({{"a", 1}, {"a_mean", time}, {"c_stddev", 1}});
  };
  EXPECT_THAT(to_markdown(compare(named(1), named(2))), HasSubstr("1 slower, 2 unchanged"));
}

// Written by Google Benchmark 1.7.1, with repetitions, a fit of complexity and a NaN counter.
TEST_F(Compare, ReadsPlainGoogleBenchmarkFiles) {
  const std::string text = read_file("tests/dashboard/data/google_benchmark.json", 1 << 20);
  const json whole = parse_json(text, "");
  json aggregates{{"context", whole["context"]}};
  for (json entry : whole["benchmarks"]) {
    if (entry["run_type"] != "aggregate") continue;
    entry["time_unit"] = "us";
    aggregates["benchmarks"].push_back(entry);
  }
  const Comparison slower = compare_text(text, json_text(aggregates));
  ASSERT_EQ(slower.rows.size(), 2);
  for (const Comparison::Row& row : slower.rows) {
    EXPECT_EQ(row.verdict, Verdict::Slower);
    EXPECT_NEAR(*row.new_microseconds / *row.old_microseconds, 1000, 1e-6);
  }
  EXPECT_THAT(slower.warnings, IsEmpty());
  aggregates["context"]["num_cpus"] = 999;
  EXPECT_THAT(compare(whole, aggregates).warnings, ElementsAre(HasSubstr("different SKUs")));
}

TEST_F(Compare, ReadsFilesAsWindowsSavesThem) {
  const std::string clean = json_text(kSteady, 2);
  std::string crlf;
  for (const char c : clean) crlf += c == '\n' ? "\r\n" : std::string(1, c);
  std::string utf16 = "\xff\xfe";
  for (const char c : crlf) utf16 += {c, '\0'};
  const std::string expected = to_json(compare_text(clean, clean));
  for (const std::string& saved : {"\xef\xbb\xbf" + clean, crlf, utf16}) {
    EXPECT_EQ(to_json(compare_text(clean, saved)), expected);
  }
}

TEST_F(Compare, ABadFileGetsAMessageThatNamesTheCause) {
  const auto with_context = [](const json& context) {
    return json_text({{"context", context}, {"benchmarks", kSteady["benchmarks"]}});
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "new.json is not JSON"},
      {"[1]", "should be an object"},
      {R"({"kernels": []})", R"("benchmarks" of the file is missing)"},
      {R"({"benchmarks": [7]})", "benchmarks[0] is 7"},
      {R"({"benchmarks": [{"real_time": 1}]})", R"("name" of benchmarks[0] is missing)"},
      {json_text(run_of({1, -1})), R"("real_time" of benchmarks[1] is -1)"},
      {json_text(run_of({1}, {{"real_time", "1,234"}})), R"(is "1,234", but should be a number)"},
      {json_text(run_of({1}, {{"time_unit", "m"}})), "should be ns, us, ms or s"},
      {json_text(run_of({1}, {{"dyn", {"T"}}})),
       R"("T" of "bindings" of benchmarks[0] is missing)"},
      {with_context({{"caches", 7}, {"num_cpus", 1}}), R"("caches" of "context")"},
      {with_context({{"isobit_format", 2}}), "is an isobit run of version 2"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { compare_text(json_text(kSteady), bad.first); },
                ThrowsMessage<Error>(HasSubstr(bad.second)));
  }
}

TEST_F(Compare, MarkupInANameStaysInsideItsCell) {
  const json name{{"name", "a|`<b>`\n# c"}};
  EXPECT_THAT(to_markdown(compare(run_of({1, 1, 1}, name), run_of({2, 2, 2}, name))),
              HasSubstr("| **slower** | `` a\\|`<b>` # c `` | 1 µs | 2 µs | +100.0% | ±3.0% |"));
}

// Six processes ran data/workload.json on an H100, with no change between them.
std::string recorded(int run) {
  return "tests/dashboard/data/h100/run" + std::to_string(run) + ".json";
}

TEST(RecordedRuns, RaiseNoAlarm) {
  for (int before = 1; before <= 6; ++before) {
    for (int after = 1; after <= 6; ++after) {
      const Comparison comparison = compare_runs(recorded(before), recorded(after));
      EXPECT_EQ(comparison.rows.size(), 14);
      EXPECT_FALSE(comparison.regressed()) << to_markdown(comparison);
    }
  }
}

TEST_F(Compare, CatchesFivePercentOnRecordedRuns) {
  for (int after = 1; after <= 6; ++after) {
    json slowed = parse_json(read_file(recorded(after), 1 << 20), "");
    for (json& entry : slowed["benchmarks"]) entry["real_time"] = 1.05 * double(entry["real_time"]);
    for (int before = 1; before <= 6; ++before) {
      const Comparison comparison =
          compare_text(read_file(recorded(before), 1 << 20), json_text(slowed));
      for (const Comparison::Row& row : comparison.rows) {
        // Of a shorter launch, 5% is within the drift between processes.
        if (*row.old_microseconds > 1.4) EXPECT_EQ(row.verdict, Verdict::Slower) << row.name;
      }
    }
  }
}

TEST_F(Compare, CatchesAChangedHashOnRecordedRuns) {
  std::string changed = read_file(recorded(2), 1 << 20);
  const std::string hash = parse_json(changed, "")["benchmarks"][0]["output_hash"];
  for (size_t at = 0; (at = changed.find(hash, at)) != std::string::npos;) changed[at] ^= 1;
  const Comparison comparison = compare_text(read_file(recorded(1), 1 << 20), changed);
  EXPECT_EQ(comparison.rows.at(0).verdict, Verdict::BitsChanged);
  EXPECT_EQ(comparison.rows.at(1).verdict, Verdict::Unchanged);
}

}  // namespace
}  // namespace isobit
