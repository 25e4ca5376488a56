// The attention loop gives the reference's bits on the emulated GPUs, for the shipped kernel and
// for kernels that change its formulas.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include "isobit/error.h"
#include "templates/templates.h"
#include "tests/common/trial.h"
#include "tests/emulator/emulated_device.h"
#include "tuner/checking/usage.h"

namespace isobit::testing {
namespace {

// A prefill's chunk that crosses a segment's end, an empty sequence, a decode, a short prompt, and
// two rows of no sequence. A few of the pages are out of range.
struct Batch {
  std::string source{*templates::kernel_source("attention")};
  std::string sizes = "F=bf16 N=4 KV=2 D=64";
  TrialOptions options{
      .index_limit = 40,
      .integers = {{"kv_lengths", {517, 0, 1100, 3}}, {"query_starts", {0, 10, 10, 11, 14}}},
      .special_floats = false,
      .exponent = 0};

  int pages = 48;
  int tokens = 16;

  Batch with(std::string_view settings) const {
    return {source + fmt::format("kernel attention = attention({})", settings), sizes, options};
  }

  Batch edited(std::string_view from, std::string_view to) const {
    Batch batch = *this;
    EXPECT_THAT(source, ::testing::HasSubstr(from));
    for (size_t at = 0; (at = batch.source.find(from, at)) != std::string::npos; at += to.size()) {
      batch.source.replace(at, from.size(), to);
    }
    return batch;
  }

  Batch sized(std::string text) const { return {source, std::move(text), options}; }

  void check(std::string_view target, std::string_view knobs) const {
    SCOPED_TRACE(fmt::format("{} on {}: {}", sizes, target, knobs));
    const auto device = emulated_device(target);
    TrialOptions own = options;
    own.unit = device->target().unit;
    const Trial trial(source, fmt::format("{} T={} B=4 P=42 PAGE=24 W={}", sizes, tokens, pages),
                      own);
    const codegen::Problem problem = trial.problem(device->target());
    codegen::Schedule schedule = codegen::default_schedule(problem, trial.dyn());
    ASSERT_EQ(schedule.back().route, "attention");
    if (!knobs.empty())
      schedule.back() = codegen::parse_schedule(fmt::format("attention {}", knobs))[0];
    EXPECT_TRUE(trial.agrees(*device, problem, schedule));
  }
};

TEST(EmulatedAttention, SchedulesOfMma) {
  Batch().check("sm_90a", "");
  Batch().check("sm_90a", "waves=1 listed=0 spread=4 buffers=3");
  Batch().check("sm_80", "waves=2 listed=1 spread=2 buffers=4");
  Batch().sized("F=bf16 N=6 KV=1 D=128").check("sm_90a", "waves=8 listed=1 buffers=6");
  Batch().sized("F=bf16 N=1 KV=1 D=256").check("sm_80", "waves=1 listed=1");
}

TEST(EmulatedAttention, SchedulesOfWgmma) {
  Batch().sized("F=bf16 N=8 KV=1 D=128").check("sm_90a", "waves=8 listed=1 buffers=10 wgmma=1");
  Batch().check("sm_90a", "waves=4 spread=4 buffers=6 wgmma=1");
  Batch batch = Batch().with("window = 2, precise = true").sized("F=f16 N=2 KV=1 D=64");
  batch.options.special_floats = true;
  batch.check("sm_90a", "waves=4 listed=1 spread=2 buffers=4 wgmma=1");
}

// Runs are longer than a wave, and start both within a tile and at its edge. A window's two ends
// have open blocks between them.
TEST(EmulatedAttention, LongRunsInThePipeline) {
  Batch batch = Batch().with("window = 330, sinks = true").sized("F=bf16 N=1 KV=1 D=64");
  batch.tokens = 270;
  batch.options.integers = {{"kv_lengths", {45, 700, 1, 140}},
                            {"query_starts", {0, 45, 128, 129, 269}}};
  batch.check("sm_90a", "waves=8 listed=1 buffers=6 wgmma=1");
}

TEST(EmulatedAttention, SchedulesOfMfma) {
  Batch().check("gfx942", "waves=1 spread=2");
  Batch().sized("F=bf16 N=3 KV=1 D=128").check("gfx90a", "waves=2 listed=1");
  Batch().with("precise = true").sized("F=f16 N=1 KV=1 D=256").check("gfx942", "waves=4 listed=1");
}

TEST(EmulatedAttention, Options) {
  const Batch all = Batch().with("window = 100, softcap = 30.0, sinks = true, precise = true");
  all.sized("F=f16 N=20 KV=1 D=64").check("sm_90a", "waves=1 listed=1 spread=8");
}

// Each row must be spared the infinities and NaNs that only its neighbours see.
TEST(EmulatedAttention, OddValuesInOddLayouts) {
  Batch batch = Batch().with("window = 2").sized("F=bf16 N=2 KV=1 D=64");
  batch.options.special_floats = true;
  batch.check("sm_90a", "listed=1");
  batch.options.placings = {{"k_cache", Placing::Transposed},
                            {"v_cache", Placing::Shifted},
                            {"q", Placing::Reversed},
                            {"y", Placing::Padded}};
  batch.check("gfx90a", "listed=1");
}

TEST(EmulatedAttention, OtherMasksAndScoresKeepTheLoop) {
  Batch()
      .edited("and key < end[t]", "and end[t] - 1 >= key and (key + t) % 3 != 0")
      .edited("else product[t, n, key]",
              "else product[t, n, key] - 0.01 * f32((n + 1) * (end[t] - key))")
      .check("sm_90a", "waves=2 listed=1 spread=2");
}

// The loop may skip a block's scaling only where it knows that the factor is 1.
TEST(EmulatedAttention, OtherFactorsAreNeverSkipped) {
  for (const char* factor : {"0.9 * power(peak - raised)", "power(peak - max(raised, best))"}) {
    Batch()
        .sized("F=bf16 N=1 KV=1 D=64")
        .edited("power(peak - raised)", factor)
        .check("sm_90a", "waves=1 listed=1");
  }
}

// Its first row has more segments than slots, and there are more runs than the grid has room for.
TEST(EmulatedAttention, ShortSegmentsAndManyRuns) {
  Batch batch = Batch()
                    .sized("F=bf16 N=1 KV=1 D=64")
                    .edited("8*segment + 8", "segment + 1")
                    .edited("8*segment", "segment")
                    .edited("+ 511", "+ 63")
                    .edited("/ 512", "/ 64");
  batch.pages = 1400;
  batch.options.integers = {{"kv_lengths", {33000, 70, 1, 200}},
                            {"query_starts", {1, 2, 10, 11, 14}}};
  batch.check("sm_90a", "waves=2 listed=1 spread=2");
}

TEST(EmulatedLoops, WithNoMatrixUnitUnderSeveralSchedules) {
  constexpr std::string_view kText = R"(
    kernel k(x: f32[dyn T, 40], n: index[T, 40]) -> (y: bf16[T, 40]) {
      y[t, h] = exp2_bf16(sum(j: x[t, j]) + {
        let total = 0.0
        for i < n[t, 0] {
          total = total * 0.5 + sum(j < 40: x[i, j] * x[t, j])
          for n[t, h] <= j < i + 3 { total = total + x[j, h] }
        }
        return total
      })
    })";
  const Trial trial(kText, "T=5", {.special_floats = false, .exponent = -3});
  for (const char* target : {"sm_90a", "gfx942"}) {
    for (const char* knobs :
         {"", "threads=128 group=128 vector=8", "threads=64 group=4 vector=16 unroll=2"}) {
      EXPECT_TRUE(trial.agrees(*emulated_device(target), knobs));
    }
  }
  EXPECT_TRUE(
      Trial("attention", "F=f32 T=3 B=1 N=2 KV=1 D=8 P=8 PAGE=4 W=3",
            {.integers = {{"kv_lengths", {9}}, {"query_starts", {0, 3}}}, .special_floats = false})
          .agrees(*emulated_device("sm_90a")));
}

TEST(AttentionInputs, SequencesShareTheRowsAndFillTheirPages) {
  const language::Definition kernel = parse_kernel("attention");
  const Bindings bindings =
      language::bind(kernel, {}, parse_bindings("F=bf16 T=30 B=3 N=2 KV=1 D=64 P=50 PAGE=16 W=7"));
  const language::Program program = language::specialize(kernel, bindings);
  const auto uses = tuner::usage_of(program, language::dyn_values(program, bindings));
  EXPECT_FALSE(uses[3].series);
  EXPECT_EQ(uses[4].series, (tuner::Series{112, 112}));
  EXPECT_EQ(uses[5].series, (tuner::Series{0, 30}));
}

TEST(EmulatedAttention, RefusesWhatTheLoopCannotDo) {
  const auto refusal = [](const Batch& batch) -> std::string {
    try {
      batch.check("sm_90a", "");
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  using ::testing::HasSubstr;
  EXPECT_THAT(refusal(Batch().sized("F=bf16 N=1 KV=1 D=80")),
              HasSubstr("64, 128, 192 or 256 wide"));
  const Batch small = Batch().sized("F=bf16 N=1 KV=1 D=64");
  EXPECT_THAT(refusal(small.edited("j < 64", "j < 32")), HasSubstr("must have 64 keys"));
  EXPECT_THAT(refusal(small.edited("mass * kept", "mass * 0.5")), HasSubstr("the same factor"));
  EXPECT_THAT(refusal(small.edited("F(1)", "F(2)")), HasSubstr("weights by 1"));
  EXPECT_THAT(refusal(small.edited("let peak = -1e30", "let peak = top")),
              HasSubstr("the next peak"));
  EXPECT_THAT(refusal(small.edited("8*segment + 8", "8*segment + 7")), HasSubstr("segment s must"));
}

}  // namespace
}  // namespace isobit::testing
