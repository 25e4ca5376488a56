// Weights that are a formula of codes, on each emulated main loop.
#include "codegen/contraction.h"
#include "support/environment.h"
#include "tests/codegen/dot_calls.h"

namespace isobit::testing::dots {
namespace {

struct Format {
  const char* name;
  const char* tensors;  // Beside x and id. Each has 2*N lines.
  const char* weight;   // Of expert e, line n and term k.
  const char* dtype = "bf16";
};

constexpr Format kFormats[] = {
    {"lossless", "packed w: F[E, 2*N, K]", "w[e, n, k]"},
    {"mxfp4", "packed w: e2m1[E, 2*N, K], s: e8m0[E, (K + 31) / 32, 2*N]",
     "F(w[e, n, k] * s[e, k / 32, n])"},
    {"mxfp4_f16", "w: e2m1[E, 2*N, K], s: e8m0[E, 2*N, (K + 31) / 32]",
     "F(w[e, n, k] * s[e, n, k / 32])", "f16"},
    {"nvfp4_f16", "packed w: e2m1[E, 2*N, K], s: e4m3[E, 2*N, (K + 15) / 16]",
     "F(w[e, n, k] * s[e, n, k / 16])", "f16"},
    {"int4", "packed w: u4[E, 2*N, K], s: F[E, (K + 31) / 32, 2*N]",
     "F(f32(w[e, n, k] - 8) * s[e, k / 32, n])"},
    {"zeros_f16", "w: u4[E, 2*N, K], s: F[E, 2*N, (K + 127) / 128], z: u4[E, 2*N, (K + 127) / 128]",
     "F(f32(w[e, n, k] - z[e, n, k / 128]) * s[e, n, k / 128])", "f16"},
    {"signed", "w: i4[E, 2*N, K], s: f32[E, 2*N]", "F(w[e, n, k] * s[e, n] + 0.25)"},
    {"codebook", "packed w: u4[E, 2*N, K], s: F[E, 16]", "s[e, w[e, n, k]]"},
    {"int8", "w: i8[E, 2*N, K], s: f32[E, (K + 47) / 48, 2*N]", "F(w[e, n, k] * s[e, k / 48, n])"},
};

// Rows choose their weights, some out of range.
std::string gated(const Format& format, std::string_view gate_line, std::string_view up_line) {
  return fmt::format(
      "kernel gated<F>(x: F[dyn T, K], id: index[T], {}) -> (y: F[T, N]) {{\n"
      "  fn weight(e, n, k) = {}\n"
      "  fn line(t, n) = dot(k: x[t, k], weight(id[t], n, k))\n"
      "  y[t, n] = F(line(t, {}) - 2 * line(t, {}))\n}}",
      format.tensors, format.weight, gate_line, up_line);
}

std::string gated(const Format& format, bool interleaved) {
  return interleaved ? gated(format, "2*n", "2*n + 1") : gated(format, "n", "N + n");
}

Call call_of(const std::string& text, const Format& format, std::string_view sizes) {
  Call call{text, fmt::format("F={} {}", format.dtype, sizes)};
  call.options.index_limit = 2;
  call.options.placing = Placing::Pitched;
  return call;
}

class Formulas : public ::testing::TestWithParam<Format> {};

TEST_P(Formulas, AreOneLaunchWithNoTemporary) {
  const std::string text = gated(GetParam(), false);
  const Call call = call_of(text, GetParam(), "T=1 E=2 N=8 K=64");
  for (const char* target : {"sm_90a", "host"}) {
    const Trial trial(text, call.bindings, {.unit = find_target(target).unit});
    EXPECT_EQ(trial.problem(find_target(target)).plan.stages.size(), 1) << target;
  }
}

TEST_P(Formulas, AgreeInEachLoop) {
  const auto number = std::ranges::find(kFormats, GetParam().name, &Format::name) - kFormats;
  const std::string text = gated(GetParam(), number % 2 == 1);
  const Call call = call_of(text, GetParam(), "T=13 E=2 N=72 K=297");
  const auto pick = [&](std::initializer_list<const char*> all) {
    return std::data(all)[number % all.size()];
  };
  check("sm_90a", call,
        pick({"wgmma rows=16 consumers=1 depth=64 claim=1 cluster=2 evict=1",
              "wgmma rows=32 depth=256 scan=1 batch=4", "wgmma rows=16 consumers=1 depth=64 span=2",
              "wgmma rows=16 consumers=3 depth=128 batch=2", "wgmma rows=16 depth=128 cluster=2",
              "wgmma rows=16 consumers=1 depth=128 claim=1", "wgmma rows=16 depth=256 batch=2",
              "wgmma rows=32 consumers=4 depth=64", "wgmma rows=16 depth=64 scan=1"}));
  check("sm_80", call,
        pick({"mma rows=16 waves=2 depth=256 buffers=3", "mma rows=8 slices=2 depth=64 scan=1"}));
  if (number % 3 == 0) check("gfx942", call, "mfma rows=16 waves=2");
  EXPECT_TRUE(Trial(text, call.bindings, call.options).agrees(runtime::open_device({})));
}

INSTANTIATE_TEST_SUITE_P(All, Formulas, ::testing::ValuesIn(kFormats),
                         [](const auto& info) { return info.param.name; });

// With few terms and many columns, one wild weight spoils few results.
TEST(Formula, TakesAnyBytes) {
  for (const Format& format : {kFormats[0], kFormats[1]}) {
    const std::string text = fmt::format(
        "kernel dense<F>(x: F[dyn T, K], {}) -> (y: f32[T, 2*N]) {{\n"
        "  let weight[e, n, k] = {}\n  y[t, n] = dot(k: x[t, k], weight[0, n, k])\n}}",
        format.tensors, format.weight);
    Call call = call_of(text, format, "T=3 E=1 N=768 K=8");
    call.options.special_floats = true;
    check("sm_90a", call, "wgmma rows=16 slices=2 depth=64 batch=2");
  }
}

// Without copies of the codes, a layer takes ten times as long.
TEST(Formula, CopiesLinesThatAlternateInEitherOrder) {
  const Format& format = kFormats[1];
  const auto is_slow = [&](const std::string& text, const Call& call) {
    const codegen::Problem problem =
        Trial(text, call.bindings, {.unit = MatrixUnit::Hopper}).problem(find_target("sm_90a"));
    const auto notes = codegen::explain(problem, codegen::parse_schedule("mma"));
    return std::ranges::any_of(notes, [](const codegen::Note& note) {
      return note.reason.find("loaded one by one") != std::string::npos;
    });
  };
  for (const auto& [first, second] : {std::pair{"2*n", "2*n + 1"}, {"2*n + 1", "2*n"}}) {
    const std::string text = gated(format, first, second);
    const Call call = call_of(text, format, "T=13 E=2 N=72 K=297");
    EXPECT_FALSE(is_slow(text, call)) << first;
    check("sm_90a", call, "wgmma rows=16 depth=128 batch=2");
    check("sm_90a", call, "mma rows=8 waves=2 depth=128");
  }
  const std::string text = gated(format, "n", "2*N - 1 - n");
  EXPECT_TRUE(is_slow(text, call_of(text, format, "T=13 E=2 N=72 K=297")));
}

// The next step's weights would overwrite registers that the matrix unit still reads.
TEST(Formula, NeedsTwoBatchesInAStep) {
  const std::string text = gated(kFormats[0], false);
  const codegen::Problem problem =
      Trial(text, "F=bf16 T=13 E=2 N=72 K=256", {.unit = MatrixUnit::Hopper})
          .problem(find_target("sm_90a"));
  EXPECT_TRUE(codegen::is_legal(problem, codegen::parse_schedule("wgmma rows=16 batch=2")));
  EXPECT_FALSE(codegen::is_legal(problem, codegen::parse_schedule("wgmma rows=16 batch=4")));
}

// ISOBIT_RANDOM_KERNELS sets how many cases it runs, and ISOBIT_RANDOM_SEED the first one's seed.
TEST(Formula, AgreesAtRandomSizesLayoutsAndSchedules) {
  const int64_t first = integer_variable("ISOBIT_RANDOM_SEED").value_or(0);
  for (int64_t i = 0; i < integer_variable("ISOBIT_RANDOM_KERNELS").value_or(5); ++i) {
    std::mt19937 random(first + i);
    const Format& format = kFormats[random() % std::size(kFormats)];
    const std::string text = gated(format, random() % 2 == 0);
    const auto size = [&](int most) {
      const int unit = 1 << random() % 2 * 3;
      return (1 + random() % (most / unit)) * unit;
    };
    const std::array sizes{size(40), size(80), size(400)};
    Call call =
        call_of(text, format, fmt::format("E=2 T={} N={} K={}", sizes[0], sizes[1], sizes[2]));
    call.options.seed = random();
    scatter_layouts(call, {"x", "w", "s", "z", "w.headers", "w.escapes", "y"}, random);
    SCOPED_TRACE(fmt::format("seed {}: {}", first + i, format.name));
    check(random() % 6 == 0 ? "gfx90a" : "sm_90a", call,
          [&](const auto& offered) { return offered[random() % offered.size()]; });
  }
}

TEST(Formula, ThatVariesWithTheRowIsStoredFirst) {
  for (const char* operands :
       {"x[t, k], bf16(w[n, k] * f32(t))", "bf16(w[t, k] * s[t]), x[n, k]"}) {
    const std::string text = fmt::format(
        "kernel f(x: bf16[N, K], w: i4[N, K], s: f32[N]) -> (y: f32[N, N]) {{ y[t, n] = dot(k: {}) "
        "}}",
        operands);
    const Call call{text, "N=5 K=32"};
    const Trial trial(text, call.bindings, {.unit = MatrixUnit::Hopper});
    EXPECT_EQ(trial.problem(find_target("sm_90a")).plan.stages.size(), 2) << operands;
    check("sm_90a", call, "mma rows=8");
  }
}

}  // namespace
}  // namespace isobit::testing::dots
