// Code from the MLIR route gives the reference's bits: on the host, under real GPU schedules on the
// emulator, and on a GPU if there is one.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>

#include "codegen/emulation.h"
#include "codegen/toolchains/host_module.h"
#include "isobit/system.h"
#include "runtime/loading/pipeline.h"
#include "support/error.h"
#include "tests/common/trial.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing {
namespace {

class MapOnDevice : public ::testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    if (GetParam() == "host") {
      device_ = &runtime::open_device({});
    } else if (GetParam() == "gpu") {
      if (best_device().kind == DeviceKind::Cpu) GTEST_SKIP() << "no GPU";
      device_ = &runtime::open_device(best_device());
    } else {
      emulated_ = emulated_device(GetParam());
      device_ = emulated_.get();
    }
  }

  runtime::Device& device() const { return *device_; }
  bool is_gpu() const { return device_->target().is_gpu(); }

  // Under the default schedule, and on a GPU under each of the others too.
  void expect_exact(const Trial& trial, std::initializer_list<std::string_view> on_gpu = {}) const {
    EXPECT_TRUE(trial.agrees(device()));
    if (!is_gpu()) return;
    for (const std::string_view knobs : on_gpu) EXPECT_TRUE(trial.agrees(device(), knobs));
  }

  void expect_all_candidates_exact(const Trial& trial) const {
    const codegen::Problem problem = trial.problem(device().target());
    ASSERT_EQ(problem.plan.stages.size(), 1);
    for (const auto& schedule : codegen::stage_schedules(problem, 0, trial.dyn())) {
      EXPECT_TRUE(trial.agrees(device(), problem, {schedule}));
    }
  }

 private:
  std::unique_ptr<runtime::Device> emulated_;
  runtime::Device* device_ = nullptr;
};

INSTANTIATE_TEST_SUITE_P(, MapOnDevice, ::testing::Values("host", "sm_90a", "gfx942", "gpu"),
                         [](const auto& info) { return std::string(info.param); });

constexpr std::string_view kWide = "threads=64 group=16 unroll=2";
constexpr std::string_view kRealigned = "threads=64 group=8 unroll=2 realign=1 stream=1";

TEST_P(MapOnDevice, Activations) {
  expect_exact({"silu_and_mul", "F=bf16 T=5 D=256"}, {kWide});
  expect_exact({"gelu_and_mul", "F=f16 T=3 D=72"});
  expect_exact({"gelu_tanh_and_mul", "F=f32 T=3 D=40"});
  expect_exact({"swigluoai_and_mul", "F=bf16 T=3 D=200"}, {"threads=64"});
  expect_exact({"sigmoid_mul", "F=bf16 T=3 H=5 D=64"}, {kWide});
}

TEST_P(MapOnDevice, PreludeFunctionsThatNoShippedKernelCalls) {
  expect_exact(
      {"kernel k<F>(x: F[dyn N]) -> (y: f32[N], z: f32[N]) {"
       "  y[n] = log(x[n]) z[n] = round(8 * x[n]) }",
       "F=f32 N=2000"});
}

TEST_P(MapOnDevice, OddWidths) {
  for (const int width : {1, 7, 12, 1234}) {
    expect_exact({"silu_and_mul", fmt::format("F=bf16 T=9 D={}", width)}, {"realign=1"});
  }
  expect_exact({"sigmoid_mul", "F=f16 T=3 H=3 D=45"}, {kRealigned});
}

TEST_P(MapOnDevice, EveryPlacingOfSourceAndDestination) {
  for (int i = 1; i < kPlacings; ++i) {
    for (const char* tensor : {"x", "y"}) {
      const TrialOptions options{.placings = {{tensor, static_cast<Placing>(i)}}};
      expect_exact({"pad", "F=f16 R=9 C=43 R2=11 C2=64", options}, {kRealigned});
    }
  }
}

TEST_P(MapOnDevice, CopiesOfEveryElementSize) {
  for (const char* dtype : {"e4m3", "i16", "u32", "f64"}) {
    expect_exact({"gather", fmt::format("F={} M=11 P=8 K=75 row=i32", dtype)}, {kRealigned});
    expect_exact({"pad3", fmt::format("F={} E=2 R=3 C=32 R2=4 C2=48", dtype)});
  }
}

TEST_P(MapOnDevice, StoresOfDifferentShapesShareOneLaunch) {
  const Trial trial("gather_spec_extras", "F=bf16 M=37 P=8 K=3 H=264");
  const codegen::Problem problem = trial.problem(device().target());
  EXPECT_EQ(codegen::lower(problem, codegen::default_schedule(problem, trial.dyn())).steps.size(),
            1);
  expect_exact(trial, {kWide});
  expect_exact({"gather_spec_extras", "F=bf16 M=2 P=0 K=3 H=264"});
}

TEST_P(MapOnDevice, EveryCandidate) {
  expect_all_candidates_exact({"gather", "F=bf16 M=5 P=8 K=515"});
  expect_all_candidates_exact(
      {"fused_gate_sigmoid_mul_add", "F=bf16 T=3 H=640", {.special_floats = false}});
}

TEST_P(MapOnDevice, SumsKeepTheirTreeUnderEveryThreadCount) {
  constexpr std::string_view kernel = R"(
    kernel total(x: f32[T, K]) -> (y: f32[T]) { y[t] = f32(sum(k: x[t, k])) })";
  const Trial trial(kernel, "T=3 K=8300", {.special_floats = false});
  expect_exact(trial);
  for (int group = 1; is_gpu() && group <= 1024; group *= 2) {
    EXPECT_TRUE(
        trial.agrees(device(), fmt::format("threads={} group={}", std::max(group, 256), group)));
  }
}

TEST_P(MapOnDevice, ReductionsOfAnyDynLength) {
  constexpr std::string_view kernel = R"(
    kernel totals(x: f32[3, dyn K], n: i32[3, K], z: f32[K, 8])
        -> (tree: f32[3], chain: f32[3], most: f32[3], whole: i64[3], down: f32[8]) {
      tree[t] = f32(sum(k: x[t, k]))
      chain[t] = f32(fold(k: x[t, k]))
      most[t] = f32(max(k where x[t, k] < 1.0: x[t, k]))
      whole[t] = i64(sum(k: n[t, k]) + max(k: n[t, k]))
      down[c] = f32(sum(k: z[k, c]))
    })";
  for (const int length : {0, 1, 9, 130, 5000}) {
    expect_exact({kernel, fmt::format("K={}", length), {.special_floats = false}},
                 {"threads=128 group=128"});
  }
}

TEST_P(MapOnDevice, EightBitFloatsRoundAndWiden) {
  // The counted floats hold every tie, and their neighbours.
  constexpr std::string_view kernel = R"(
    kernel convert<Q>(x: f32[N], codes: Q[N])
        -> (rounded: Q[N], counted: Q[3, 8192], wide: f32[N], last: Q[]) {
      rounded[i] = Q(x[i] * 64.0)
      counted[j, i] = Q(from_bits((i << 19) + j - 1))
      wide[i] = codes[i]
      last = Q(x[N - 1])
    })";
  for (const char* dtype : {"e4m3", "e4m3fnuz"}) {
    expect_exact({kernel, fmt::format("Q={} N=2001", dtype), {.exponent = -3}});
  }
}

TEST_P(MapOnDevice, AFoldOfTwoTerms) {
  constexpr std::string_view kernel = R"(
    kernel weigh(x: f32[dyn K, 24], c: f32[K]) -> (y: f32[24]) {
      y[n] = fold(k where k % 5 != 3: x[k, n], c[k])
    })";
  for (const int length : {0, 7, 70}) {
    expect_exact({kernel, fmt::format("K={}", length), {.special_floats = false}});
  }
}

constexpr std::string_view kQuantise = R"(
  kernel quantise<F>(x: F[dyn T, H], live: i32[T], inout scales: f32[T, (H + 127) / 128])
      -> (codes: e4m3[T, H]) {
    let scale[t, b] = max(k < 128 where 128*b + k < H: abs(x[t, 128*b + k])) / 448.0
    scales[t, b] = scale[t, b] where live[t] > 0
    codes[t, h] = e4m3(x[t, h] * (1.0 / scale[t, h / 128]))
  })";

TEST_P(MapOnDevice, BlocksOfARowHaveTheirOwnReductions) {
  expect_all_candidates_exact({kQuantise, "F=bf16 T=5 H=384", {.special_floats = false}});
  for (const int width : {1, 200, 259}) {
    expect_exact({kQuantise, fmt::format("F=f16 T=9 H={}", width)}, {kRealigned});
  }
}

TEST_P(MapOnDevice, TheFp8Layer) {
  const TrialOptions options{.index_limit = 3, .special_floats = false};
  expect_exact({"moe_fp8", "F=bf16 T=3 H=200 E=3 I=136 S=2", options});
}

TEST_P(MapOnDevice, ChainedRowReductions) {
  constexpr std::string_view softmax = R"(
    kernel softmax<F>(x: F[dyn T, N]) -> (y: F[T, N]) {
      let most[t] = max(n: x[t, n])
      let total[t] = sum(n: exp(x[t, n] - most[t]))
      y[t, n] = F(exp(x[t, n] - most[t]) / total[t])
    })";
  expect_exact({softmax, "F=bf16 T=5 N=1000", {.special_floats = false}},
               {"threads=256 group=128", "threads=64 group=32 unroll=2"});
  expect_exact({softmax, "F=f32 T=9 N=5"});
  expect_exact({"fused_gate_sigmoid_mul_add", "F=f16 T=5 H=131", {.special_floats = false}},
               {kRealigned});
}

TEST_P(MapOnDevice, NestedReductions) {
  constexpr std::string_view blocks = R"(
    kernel blocks(x: f16[dyn T, 384], w: f16[N, 384], scale: f32[N, 3]) -> (y: f32[T, N]) {
      y[t, n] = f32(fold(b: scale[n, b] * sum(k < 128: x[t, 128*b + k] * w[n, 128*b + k])))
    })";
  expect_exact({blocks, "T=2 N=5", {.special_floats = false}}, {"threads=64 group=4"});
}

TEST_P(MapOnDevice, PortableDots) {
  const TrialOptions options{.index_limit = 3, .special_floats = false};
  expect_exact({"gemm", "F=bf16 M=3 K=2112 N=5", options});
  expect_exact({"moe", "F=bf16 T=3 H=200 E=3 I=48 S=10", options});
}

TEST_P(MapOnDevice, TheHighestWriterWins) {
  constexpr std::string_view histogram = R"(
    kernel marks(at: index[dyn A, B], x: i32[A, B], inout y: i32[7]) {
      y[at[a, b]] = x[a, b] where x[a, b] % 3 != 0
    })";
  const Trial rows("scatter", "F=f16 M=70 P=8 K=24");
  for (const std::string_view knobs : {"claim=0", "claim=1"}) {
    EXPECT_TRUE(rows.agrees(device(), knobs));
  }
  expect_exact({histogram, "A=13 B=21"});
}

TEST_P(MapOnDevice, EveryNanHasTheSameBits) {
  constexpr std::string_view kernel = R"(
    kernel nans(x: f32[N]) -> (seen: u32[N], scaled: f32[N], hidden: f32[N]) {
      seen[i] = u32(bits(-sqrt(x[i])))
      scaled[i] = from_bits(bits(-sqrt(x[i])) >> 1) * x[i]
      hidden[i] = from_bits(bits(-sqrt(x[i])) >> 1) * (1.0 - (-sqrt(x[i])))
    })";
  expect_exact({kernel, "N=256"});
}

TEST_P(MapOnDevice, MoreRowsThanAGridAxisHolds) {
  expect_exact({"gather", "F=u8 M=66000 P=8 K=1"});
}

// Only the last row is read back: its numbers pass 2^32.
TEST_P(MapOnDevice, MoreElementsThanThirtyTwoBitsCount) {
  constexpr int64_t kColumns = 48;
  const std::array<int64_t, 1> rows{(int64_t{1} << 32) / kColumns + 4099};
  const language::Definition kernel = parse_kernel(R"(
    kernel count() -> (y: u8[dyn T, 48]) { y[t, c] = u8((48 * t + c) % 251) })");
  const codegen::Problem problem = runtime::specialize(kernel, {}, device().target()).problem;
  const codegen::Executable executable =
      codegen::lower(problem, {{"map", {{"vector", 1}, {"unroll", 4}}}});
  std::array<uint8_t, kColumns> last{};
  if (GetParam() == "gpu") {
    const runtime::Buffer y(device(), rows[0] * kColumns);
    const TensorView view{y.data(), DType::U8, {}, 2, {rows[0], kColumns}, {kColumns, 1}};
    runtime::Pipeline(device(), executable).run({&view, 1}, rows, nullptr, nullptr);
    device().download(last.data(), y.data() + y.bytes() - kColumns, kColumns, nullptr);
  } else {
    // The last block alone, with every row at one address.
    const codegen::Step& step = executable.steps.front();
    const codegen::HostModule module(step.unit.compile().bytes, step.unit.symbol);
    const uint64_t arguments[] = {reinterpret_cast<uint64_t>(last.data()), 0,
                                  static_cast<uint64_t>(rows[0])};
    const int64_t blocks = executable.program.evaluate(step.blocks, rows);
    for (codegen::EmulatedThread self{0, blocks - 1, blocks}; self.thread < step.threads;
         ++self.thread) {
      if (is_gpu()) {
        reinterpret_cast<codegen::EmulatedFunction>(module.function())(arguments, &self);
      } else {
        reinterpret_cast<codegen::HostFunction>(module.function())(arguments, blocks - 1, blocks);
      }
    }
  }
  for (int c = 0; c < kColumns; ++c) EXPECT_EQ(last[c], (kColumns * (rows[0] - 1) + c) % 251) << c;
}

// Address space with no memory behind it, but for the pages that are opened.
class Reservation {
 public:
  static constexpr int64_t kPage = 4096;

  explicit Reservation(size_t bytes)
      : bytes_(bytes),
        start_(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {}
  Reservation(const Reservation&) = delete;
  ~Reservation() { munmap(start_, bytes_); }

  uint8_t* open(int64_t offset, uint8_t fill) const {
    uint8_t* page = static_cast<uint8_t*>(start_) + offset;
    EXPECT_EQ(mprotect(page, kPage, PROT_READ | PROT_WRITE), 0);
    std::memset(page, fill, kPage);
    return page;
  }

 private:
  size_t bytes_;
  void* start_;
};

// Rows lie 2^32 elements apart, and touching an excluded one ends the test.
TEST_P(MapOnDevice, HugeStridesAndExcludedRows) {
  if (GetParam() == "gpu") GTEST_SKIP() << "needs the process's own memory";
  const language::Definition kernel = parse_kernel(R"(
    kernel even(x: u8[4, 64], inout y: u8[4, 64]) {
      y[r, c] = u8((if r == 2 then x[r, c] else y[r, c]) + sum(s where s % 2 == 0: x[s, c])
                   + (if r == 3 then x[r, c] else 0)) where r % 2 == 0
    })");
  constexpr int64_t kStride = int64_t{1} << 32;
  const Reservation x(4 * kStride);
  const Reservation y(4 * kStride);
  x.open(2 * kStride, 20);
  const uint8_t* last = y.open(2 * kStride, 0);
  const std::array views{TensorView{x.open(0, 1), DType::U8, {}, 2, {4, 64}, {kStride, 1}},
                         TensorView{y.open(0, 100), DType::U8, {}, 2, {4, 64}, {kStride, 1}}};
  const codegen::Problem problem =
      runtime::specialize(kernel, {}, device().target(), views).problem;
  const runtime::Pipeline pipeline(device(), problem, codegen::default_schedule(problem, {}));
  const runtime::Buffer workspace(device(), pipeline.workspace_bytes({}) + 1);
  pipeline.run(views, {}, workspace.data(), nullptr);
  EXPECT_EQ(static_cast<const uint8_t*>(views[1].data)[63], 100 + 21);
  EXPECT_EQ(last[63], 20 + 21);
  EXPECT_EQ(last[64], 0);
}

}  // namespace
}  // namespace isobit::testing
