// The Kernel API on the host: making kernels, wrong calls, the warm path and the switches.
#include <fmt/core.h>

#include <cstdlib>
#include <random>
#include <set>

#include "codegen/toolchains/nvidia_search.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "isobit/system.h"
#include "runtime/calls/aliasing.h"
#include "support/files.h"
#include "tests/common/failure.h"
#include "tests/common/forked.h"
#include "tests/runtime/rig.h"

namespace {
thread_local int64_t allocations = 0;
}

// Counts what the library allocates.
void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace isobit::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

class KernelApi : public WithCache {
 protected:
  // With its stages apart, so that it needs a workspace.
  static Rig moe(int64_t tokens = 3) {
    return {runtime::open_device({}), Kernel::load("moe").with_schedule("map | map | map"),
            bf16({{"T", tokens}, {"S", 2}, {"E", 4}, {"H", 64}, {"I", 64}})};
  }
  static Rig activation(int64_t width) {
    return {runtime::open_device({}), "silu_and_mul", bf16({{"T", 3}, {"D", width}})};
  }
};

TEST_F(KernelApi, LoadsOneKernelOfAFileSavedAsUtf16) {
  std::string bytes = "\xff\xfe";
  for (const char c : std::string_view("kernel a(x: f32[N]) -> (y: f32[N]) { y[n] = x[n] }\r\n"
                                       "kernel b(x: f16[N]) -> (y: f16[N]) { y[n] = x[n] }\r\n")) {
    bytes += {c, '\0'};
  }
  const std::string file = path("two:kernels.kern");
  write_file(file, bytes);
  EXPECT_EQ(Kernel::load(file + ":b").signature().name, "b");
  EXPECT_THAT([&] { Kernel::load(file); }, fails_with(ErrorKind::Argument, "name one of a, b"));
  EXPECT_THAT([&] { Kernel::load(file + ":c"); }, fails_with(ErrorKind::Argument, "no kernel 'c'"));
  EXPECT_THAT([] { Kernel::load("no/such.kern"); },
              fails_with(ErrorKind::Argument, "no/such.kern"));
  EXPECT_THAT([] { Kernel::load("mo"); }, fails_with(ErrorKind::Argument, "moe, "));
  EXPECT_EQ(Kernel::load("MoE").signature().name, "moe");
}

TEST_F(KernelApi, WrongViewsAreErrorsThatNameThem) {
  const std::pair<const char*, void (*)(TensorView&)> faults[] = {
      {"x has 9 axes", [](TensorView& x) { x.rank = 9; }},
      {"x has the negative size -1", [](TensorView& x) { x.shape[0] = -1; }},
      {"x has sizes that multiply", [](TensorView& x) { x.shape[0] = INT64_MAX; }},
      {"span more than any memory", [](TensorView& x) { x.strides[0] = INT64_MIN; }},
      {"x has elements, but its data is null", [](TensorView& x) { x.data = nullptr; }},
      {"not a multiple of 2", [](TensorView& x) { x.data = static_cast<char*>(x.data) + 1; }},
  };
  for (const auto& fault : faults) {
    Rig rig = activation(8);
    fault.second(rig.argument("x"));
    EXPECT_THAT([&] { rig.kernel().launch(rig.arguments()); },
                fails_with(ErrorKind::Argument, fault.first));
  }
}

TEST_F(KernelApi, WrongCountsWorkspacesAndSchedulesAreErrors) {
  Rig rig = moe();
  const Kernel& kernel = rig.kernel();
  const std::span<const TensorView> arguments = rig.arguments();
  const Workspace enough = rig.workspace(kernel);
  const auto expect_error = [&](size_t count, Workspace workspace, const char* words) {
    EXPECT_THAT([&] { kernel.launch(arguments.first(count), nullptr, workspace); },
                fails_with(ErrorKind::Argument, words));
  };
  expect_error(2, enough, "takes 5 inputs and 1 output, but got 2");
  expect_error(5, enough, "the output y is missing");
  expect_error(6, {}, "needs a workspace of");
  expect_error(6, {enough.data, enough.bytes - 1}, "needs a workspace of");
  expect_error(6, {static_cast<char*>(enough.data) + 8, enough.bytes}, "not aligned");
  expect_error(6, {arguments[1].data, enough.bytes}, "the workspace overlaps w13");
  EXPECT_THAT([&] { kernel.with_schedule("nonsense").prepare(arguments); },
              fails_with(ErrorKind::Argument, "not a legal schedule"));
}

TEST_F(KernelApi, ALaunchOrAWorkspacePastItsLimitIsRefused) {
  std::string inputs;
  std::string total = "0";
  for (int i = 0; i < 130; ++i) {
    inputs += fmt::format("{}x{}: f32[dyn T, 2, 2, 2]", i == 0 ? "" : ", ", i);
    total += fmt::format(" + x{}[t, a, b, c]", i);
  }
  const Kernel wide = Kernel::from_source(
      fmt::format("kernel k({}) -> (y: f32[T, 2, 2, 2]) {{ y[t, a, b, c] = {} }}", inputs, total));
  const std::vector views(130,
                          TensorView::compact(nullptr, DType::F32, std::vector<int64_t>(4, 2)));
  EXPECT_THAT([&] { wide.prepare(views); }, fails_with(ErrorKind::Compile, "the limit is 512"));

  const Kernel squared = Kernel::from_source(R"(kernel k(x: f32[dyn T, 4]) -> (y: f32[T, 4]) {
    let a[t, u] = dot(k: x[t, k], x[u, k])
    y[t, n] = dot(u: a[t, u], x[u, n])
  })");
  const std::array x{TensorView::compact(nullptr, DType::F32, std::array<int64_t, 2>{1 << 24, 4})};
  EXPECT_THAT([&] { squared.prepare(x); }, fails_with(ErrorKind::Argument, "2^48"));
}

TEST_F(KernelApi, AnAllocatorSuppliesOutputsAndWorkspace) {
  struct Prepared : Allocator {
    TensorView y;
    Workspace scratch;

    void* output(int parameter, const TensorView& view) override {
      EXPECT_EQ(parameter, 5);
      EXPECT_EQ(view.shape, y.shape);
      return y.data;
    }
    void* workspace(size_t bytes, DeviceId /*device*/) override {
      EXPECT_EQ(bytes, scratch.bytes);
      return scratch.data;
    }
  } allocator;
  Rig rig = moe();
  allocator.y = rig.argument("y");
  allocator.scratch = rig.workspace(rig.kernel());
  const auto inputs = std::span(rig.arguments()).first(5);
  rig.upload();
  rig.kernel().launch(inputs, nullptr, allocator);
  EXPECT_EQ(rig.actual(), rig.expected());
  EXPECT_EQ(rig.kernel().outputs(inputs).at(0).shape, allocator.y.shape);
}

TEST_F(KernelApi, ARepeatedCallAllocatesNothing) {
  Rig rig = moe();
  const Workspace workspace = rig.workspace(rig.kernel());
  const int64_t cold = allocations;
  rig.upload();
  rig.kernel().launch(rig.arguments(), nullptr, workspace);
  const int64_t warm = allocations;
  const int64_t launches = counter("launches");
  ASSERT_GT(warm, cold);

  const int64_t before = allocations;
  rig.kernel().launch(rig.arguments(), nullptr, workspace);
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(counter("launches"), launches + rig.kernel().prepare(rig.arguments()).launches);
}

TEST_F(KernelApi, MoreShapesThanAThreadRemembersShareAFewBinaries) {
  const Kernel kernel = Kernel::load("silu_and_mul");
  const int64_t compiles = counter("compiles");
  for (int64_t rows = 1; rows <= 5000; ++rows) {
    const std::array shape{rows, int64_t{48}};
    const std::array x{TensorView::compact(nullptr, DType::F16, shape)};
    ASSERT_EQ(kernel.prepare(x).bindings.sizes.at("T"), rows);
  }
  EXPECT_LE(counter("compiles") - compiles, 14);
}

TEST_F(KernelApi, TheStrideOfAnAxisOfLengthOneMakesNoNewBinary) {
  Rig rig(runtime::open_device({}), "silu_and_mul", bf16({{"T", 1}, {"D", 64}}));
  rig.expect_exact();
  const int64_t compiles = counter("compiles");
  for (const int64_t stride : {0, 1, -3}) rig.place("x", {stride, 1}).expect_exact();
  EXPECT_EQ(counter("compiles"), compiles);
}

TEST_F(KernelApi, DumpsAndLogsEvenWhenTheCodeIsCached) {
  activation(88).expect_exact();
  const ScopedVariable dump("ISOBIT_DUMP_DIR", path("dump/here"));
  const ScopedVariable log("ISOBIT_LOG", "INFO");
  ::testing::internal::CaptureStderr();
  activation(88).expect_exact();
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("D=88 F=bf16 T=3 on cpu: map"));
  for (const char* pattern : {"*.ir", "*.mlir", "*.ll"}) {
    EXPECT_EQ(matching_files(path("dump/here"), pattern).size(), 1) << pattern;
  }
}

TEST_F(KernelApi, EmitsStagesWithNoGpu) {
  const Kernel kernel = Kernel::load("silu_and_mul");
  const auto emit = [&](const char* target, const char* stage) {
    return kernel.compile(bf16({{"D", 64}}), target, parse_emit(stage)).at(0).bytes;
  };
  EXPECT_THAT(emit("host", "ir"), StartsWith("kernel silu_and_mul"));
  EXPECT_THAT(emit("sm_80-56", "PTX"), HasSubstr(".target sm_80"));
  EXPECT_THAT([&] { emit("host", "ptx"); }, fails_with(ErrorKind::Argument, "an NVIDIA target"));
  EXPECT_THAT([&] { emit("sm_80", "source"); }, fails_with(ErrorKind::Argument, "no source form"));
  EXPECT_THAT([&] { emit("sm_80", "sass"); }, fails_with(ErrorKind::Argument, "ir, mlir"));

  EXPECT_THAT([&] { codegen::run_ptxas("/bin/true", "", find_target("sm_80")); },
              fails_with(ErrorKind::Environment, "can't assemble"));
  const auto programs = codegen::program_candidates("ptxas");
  if (programs.empty()) GTEST_SKIP() << "there is no ptxas";
  EXPECT_THAT(emit("sm_80", "cubin"), StartsWith("\177ELF"));
  EXPECT_THAT(codegen::run_ptxas(programs[0], emit("sm_80", "ptx"), find_target("sm_80")),
              StartsWith("\177ELF"));
}

TEST_F(KernelApi, CountersComeInPrometheusFormat) {
  activation(8).expect_exact();
  EXPECT_THAT(prometheus_stats(),
              HasSubstr("\n# TYPE isobit_launches_total counter\nisobit_launches_total " +
                        std::to_string(counter("launches")) + "\n"));
  EXPECT_GT(counter("launches"), 0);
}

std::multiset<intptr_t> bytes_of(const TensorView& view) {
  std::multiset<intptr_t> bytes;
  for (int64_t element = 0; element < view.elements(); ++element) {
    auto address = reinterpret_cast<intptr_t>(view.data);
    for (int64_t axis = 0, rest = element; axis < view.rank; rest /= view.shape[axis++]) {
      address += rest % view.shape[axis] * view.strides[axis] * size_of(view.dtype);
    }
    for (int byte = 0; byte < size_of(view.dtype); ++byte) bytes.insert(address + byte);
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(1);
  const auto any_view = [&] {
    TensorView view{reinterpret_cast<void*>(4096 + random() % 64),
                    std::array{DType::U8, DType::F16, DType::F32}[random() % 3]};
    view.rank = static_cast<int>(random() % 4);
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = static_cast<int64_t>(random() % 5);
      view.strides[axis] = static_cast<int64_t>(random() % 33) - 16;
    }
    return view;
  };
  int shared_cases = 0;
  for (int round = 0; round < 20'000; ++round) {
    const TensorView a = any_view();
    const TensorView b = any_view();
    const auto of_a = bytes_of(a);
    const bool shared =
        std::ranges::any_of(bytes_of(b), [&](intptr_t at) { return of_a.count(at); });
    ASSERT_EQ(runtime::overlaps(a, b), shared) << round;
    const bool repeats = std::ranges::adjacent_find(of_a) != of_a.end();
    ASSERT_GE(runtime::may_overlap_itself(a), repeats) << round;
    shared_cases += shared;
  }
  EXPECT_GT(shared_cases, 1000);
}

}  // namespace
}  // namespace isobit::testing
