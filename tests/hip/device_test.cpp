// The HIP device, against the stand-in library and against HIP's own header.
#include <gmock/gmock.h>

#include <array>

#include "isobit/kernel.h"
#include "isobit/system.h"
#include "runtime/devices/device.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "tests/common/process.h"
#include "tests/common/scratch.h"
#include "tests/hip/stand_in.h"

namespace isobit::testing {
namespace {

using namespace ::testing;
using namespace runtime::hip;

constexpr DeviceId kGfx942{DeviceKind::Hip, 0};
constexpr DeviceId kGfx90a{DeviceKind::Hip, 1};

class HipDevice : public Test {
 protected:
  ~HipDevice() override {
    take_hip_launches();
    EXPECT_EQ(live_hip_objects(), 0);
    EXPECT_EQ(hipGetLastError(), 0);
  }

  // silu_and_mul on addresses that the stand-in never follows.
  static void launch(DeviceId device, int64_t rows, int64_t width, runtime::Stream stream) {
    const std::array<int64_t, 2> in{rows, 2 * width};
    const std::array<int64_t, 2> out{rows, width};
    const std::array views{
        TensorView::compact(reinterpret_cast<void*>(kInput), DType::BF16, in, device),
        TensorView::compact(reinterpret_cast<void*>(kOutput), DType::BF16, out, device)};
    Kernel::load("silu_and_mul").launch(views, stream);
  }

  static constexpr uint64_t kInput = uint64_t{1} << 50;
  static constexpr uint64_t kOutput = uint64_t{1} << 52;

 private:
  ScratchFolder folder_;
  ScopedVariable cache_{"ISOBIT_CACHE_DIR", folder_.path()};
};

TEST_F(HipDevice, ListsTheGpusThatHaveATarget) {
  std::vector<std::string> found;
  for (const DeviceDescription& device : devices()) {
    if (device.id.kind != DeviceKind::Hip) continue;
    found.push_back(fmt::format("{} {} {}", device.sku, device.matrix_unit, device.driver));
  }
  EXPECT_THAT(found, ElementsAre("gfx942-304 cdna3 HIP 6.3", "gfx90a-110 cdna2 HIP 6.3"));
  EXPECT_THAT([] { runtime::open_device({DeviceKind::Hip, 2}); },
              ThrowsMessage<Error>(HasSubstr("is gfx1100, and isobit's AMD targets are gfx90a")));
}

TEST_F(HipDevice, MovesMemory) {
  runtime::Device& device = runtime::open_device(kGfx90a);
  const runtime::Buffer first(device, 4);
  const runtime::Buffer second(device, 4);
  std::string text = "abcd";
  device.upload(first.data(), text.data(), 4, nullptr);
  device.fill(first.data() + 1, 'x', 2, nullptr);
  device.copy(second.data(), first.data(), 4, nullptr);
  device.download(text.data(), second.data(), 4, nullptr);
  EXPECT_EQ(text, "axxd");
  EXPECT_THAT([&] { device.fill(first.data(), 0, 5, nullptr); },
              ThrowsMessage<Error>(HasSubstr("hipErrorInvalidValue")));
  EXPECT_THAT([&] { device.allocate(size_t{1} << 40); },
              Throws<Error>(Property(&Error::kind, ErrorKind::OutOfMemory)));
}

TEST_F(HipDevice, LaunchesOnTheTensorsGpuWhicheverIsCurrent) {
  launch(kGfx90a, 77, 512, nullptr);
  const std::vector<HipLaunch> launches = take_hip_launches();
  ASSERT_THAT(launches, SizeIs(1));
  EXPECT_EQ(launches[0].device, 1);
  EXPECT_EQ(launches[0].threads % 64, 0);
  EXPECT_THAT(launches[0].arguments, IsSupersetOf<uint64_t>({kInput, kOutput, 1024, 512}));
  int current = -1;
  hipGetDevice(&current);
  EXPECT_EQ(current, 0);
}

TEST_F(HipDevice, LaunchesNoEmptyGrid) {
  launch(kGfx942, 0, 512, nullptr);
  EXPECT_THAT(take_hip_launches(), IsEmpty());
}

TEST_F(HipDevice, RefusesMoreThreadsThanHipCounts) {
  EXPECT_THAT([] { launch(kGfx942, int64_t{1} << 30, 4096, nullptr); },
              Throws<Error>(Property(&Error::kind, ErrorKind::Argument)));
}

TEST_F(HipDevice, CompilesAShapeFirstSeenInACapture) {
  runtime::Device& device = runtime::open_device(kGfx90a);
  const auto recording = device.record([&](runtime::Stream stream) {
    EXPECT_TRUE(device.is_capturing(stream));
    launch(kGfx90a, 3, 1234, stream);
  });
  EXPECT_THAT(take_hip_launches(), IsEmpty());
  EXPECT_EQ(recording->replay(), 250);
  recording->replay();
  EXPECT_THAT(take_hip_launches(), SizeIs(2));
}

TEST_F(HipDevice, EndsACaptureThatFails) {
  runtime::Device& device = runtime::open_device(kGfx942);
  EXPECT_THAT([&] { device.record([&](runtime::Stream) { device.allocate(1); }); },
              ThrowsMessage<Error>(HasSubstr("hipErrorStreamCaptureUnsupported")));
  hipGetLastError();
  EXPECT_NE(runtime::Buffer(device, 1).data(), nullptr);
}

// Runs the command with no ROCm but what `variables` name.
void expect_exit(int status, std::vector<std::string> variables, const std::string& command,
                 const std::string& message) {
  const ScratchFolder cache;
  variables.insert(variables.begin(), {"env", "-i", "ISOBIT_CACHE_DIR=" + cache.path().string()});
  variables.insert(variables.end(), {"/bin/sh", "-c", "\"$0\" " + command, ISOBIT_CLI});
  const ProcessResult result = run_process(variables);
  EXPECT_EQ(result.status, status) << result.output;
  EXPECT_THAT(result.output, HasSubstr(message));
}

const std::string kCheck = "check silu_and_mul --set T=1 --set D=8 --set F=f16 --device hip";
const std::string kCompile =
    "compile gemm --set N=8 --set K=8 --set F=f16 --target gfx942 --emit hsaco -o /dev/null";

// The stand-in runs no kernel, which the commands must notice.
TEST(Rocm, CommandsReachTheDevice) {
  expect_exit(1, {"ROCM_PATH=" ISOBIT_STAND_IN_ROCM}, kCheck, "on gfx942-304");
  expect_exit(1, {"ROCM_PATH=" ISOBIT_STAND_IN_ROCM}, "selftest --device hip",
              "compiled code gives wrong bits");
}

TEST(Rocm, Missing) {
  if (std::filesystem::exists("/opt/rocm")) GTEST_SKIP() << "ROCm is installed";
  expect_exit(3, {}, kCheck, "there is no libamdhip64");
  expect_exit(3, {}, kCompile, "there is no libhiprtc");
  expect_exit(3, {"ISOBIT_HIPRTC=" ISOBIT_LONE_HIPRTC}, kCompile, "needs libamd_comgr");
}

TEST(Rocm, TooOld) {
  expect_exit(3, {"ROCM_PATH=" ISOBIT_STAND_IN_ROCM, "HIP_STAND_IN_MAJOR=5"}, kCheck,
              "is from ROCm 5; install ROCm 6");
  expect_exit(3, {"ISOBIT_HIPRTC=" ISOBIT_OLD_HIPRTC}, kCompile,
              "too old for gfx942; install ROCm 6");
}

// conda-forge's ROCm has no headers. Triton's wheel, which the Python tests need anyway, has.
std::optional<std::string> include_folder_with(const std::string& header) {
  const std::string triton = "lib/python3*/site-packages/triton/backends/amd/include";
  for (const auto& [root, folder] : std::map<std::string, std::string>{
           {text_variable("ROCM_PATH").value_or("/opt/rocm"), "include"},
           {text_variable("VIRTUAL_ENV").value_or(".venv"), triton}}) {
    const auto headers = matching_files(root, fmt::format("{}/hip/{}", folder, header));
    if (!headers.empty()) return std::filesystem::path(headers[0]).parent_path().parent_path();
  }
  return std::nullopt;
}

void expect_declarations_match(const std::string& header, const std::string& option) {
  const auto folder = include_folder_with(header);
  if (!folder) GTEST_SKIP() << "there is no " << header << " under ROCM_PATH or in .venv";
  const ProcessResult result =
      run_process({"clang++-22", "-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", option,
                   "-I.", "-Iinclude", "-isystem", *folder, "-xc++", "tests/hip/declarations.inc"});
  EXPECT_EQ(result.status, 0) << result.output;
}

TEST(Rocm, DeclarationsMatchItsHeader) {
  expect_declarations_match("hip_runtime_api.h", "-UWITH_HIPRTC");
}

TEST(Rocm, DeclarationsMatchHiprtcsHeader) {
  expect_declarations_match("hiprtc.h", "-DWITH_HIPRTC");
}

}  // namespace
}  // namespace isobit::testing
