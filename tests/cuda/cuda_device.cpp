// The CUDA device's use of the driver, on the stand-in. What the kernels compute is not seen here.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "codegen/executable.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "isobit/bundle.h"
#include "runtime/calls/specialization.h"
#include "runtime/devices/cuda_driver.h"
#include "stand_in.h"
#include "support/shared_library.h"
#include "tests/common/failure.h"
#include "tests/common/forked.h"
#include "tests/common/scratch.h"

namespace isobit::testing {
namespace {

namespace cuda = runtime::cuda;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Two declarations agree if each parameter is passed alike, and each pointer to a result points to
// as many bytes.
template <typename Ours, typename Theirs>
constexpr bool is_passed_alike() {
  using Pointee = std::remove_pointer_t<Ours>;
  if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<Pointee>) {
    return sizeof(Pointee) == sizeof(std::remove_pointer_t<Theirs>) && std::is_pointer_v<Theirs>;
  }
  // NOLINTNEXTLINE(bugprone-sizeof-expression): handles are pointers.
  return sizeof(Ours) == sizeof(Theirs) && !std::is_floating_point_v<Theirs>;
}

template <typename... Ours, typename... Theirs>
constexpr bool agree(cuda::Result (* /*ours*/)(Ours...), CUresult (* /*theirs*/)(Theirs...)) {
  return (is_passed_alike<Ours, Theirs>() && ...);
}

#define ISOBIT_COMPARE(member, symbol, parameters) \
  static_assert(agree(cuda::Driver().member, &(symbol)));
ISOBIT_CUDA_FUNCTIONS(ISOBIT_COMPARE)

// The stand-in reads the other constants and the structures' fields as cuda.h has them.
static_assert(cuda::kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(cuda::kThreadLocalCapture == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
static_assert(sizeof(cuda::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(std::to_array(cuda::kTensorMapTypes) ==
              std::array<int, 4>{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64});

constexpr DeviceId kHopper{DeviceKind::Cuda, 0};
constexpr DeviceId kOrin{DeviceKind::Cuda, 1};
constexpr DeviceId kFuture{DeviceKind::Cuda, 2};
constexpr DeviceId kB200{DeviceKind::Cuda, 4};
constexpr DeviceId kB300{DeviceKind::Cuda, 5};

// It asks a child, so as not to load NVRTC here.
bool has_nvrtc() {
  return Forked([] {
           try {
             codegen::nvrtc_version();
           } catch (const Error&) {
             std::_Exit(1);
           }
         })
      .passes();
}

class Cuda : public ::testing::Test {
 protected:
  ~Cuda() override { stand_in::on_launch = nullptr; }

  std::string path(const char* name) const { return scratch_.path() / name; }

  // At addresses that nothing reads.
  static void launch(const Case& item, DeviceId device, void* stream = nullptr) {
    const auto program = language::specialize(runtime::definition_of(item.kernel), item.bindings);
    const auto address = [](size_t i) { return reinterpret_cast<void*>((i + 1) << 40); };
    std::vector<TensorView> views;
    for (int i = 0; i < std::ssize(program.tensors); ++i) {
      views.push_back(
          runtime::compact_view(program, i, language::dyn_values(program, item.bindings), device));
      views.back().data = address(i);
    }
    item.kernel.launch(views, stream, {address(views.size()), item.kernel.workspace_bytes(views)});
  }

  static Case activation(int64_t width) {
    return {Kernel::load("silu_and_mul"), {{{"T", 4}, {"D", width}}, {{"F", DType::BF16}}}};
  }

 private:
  ScratchFolder scratch_;
  ScopedVariable cache_{"ISOBIT_CACHE_DIR", path("cache")};
};

// It comes first, while this process has not started the driver or loaded NVRTC.
TEST_F(Cuda, AForkedChildRunsABundleForItsArchitectureWithNoNvrtc) {
  const Case moe{Kernel::load("moe"),
                 {{{"T", 1}, {"S", 2}, {"E", 4}, {"H", 256}, {"I", 128}},
                  {{"F", DType::BF16}, {"expert", DType::I32}}}};
  if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  ASSERT_TRUE(Forked([&] {
                write_bundle(path("bundle"), {moe}, std::array{std::string("sm_90a")});
              }).passes());
  const ScopedVariable variables[] = {{"ISOBIT_BUNDLE", path("bundle")},
                                      {"ISOBIT_NO_COMPILE", "1"},
                                      {"ISOBIT_NVRTC", path("none")},
                                      {"ISOBIT_CACHE_DIR", "/dev/null/cache"},
                                      {"PATH", ""}};
  EXPECT_TRUE(Forked([&] {
                const int64_t compiles = counter("compiles");
                const int64_t launches = counter("launches");
                launch(moe, kHopper);
                EXPECT_EQ(counter("compiles"), compiles);
                EXPECT_GE(counter("launches"), launches + 2);
                EXPECT_THAT(loaded_libraries(), Not(Contains(HasSubstr("nvrtc"))));
                Case outside = moe;
                outside.bindings.sizes["H"] = 512;
                EXPECT_THAT([&] { launch(outside, kHopper); },
                            fails_with(ErrorKind::Environment, "ISOBIT_NO_COMPILE forbids"));
              }).passes());
}

TEST_F(Cuda, GpusGetTheTargetOfTheirGeneration) {
  ::testing::internal::CaptureStderr();
  std::vector<std::string> found;
  for (const DeviceDescription& device : devices()) {
    if (device.id.kind == DeviceKind::Cuda) found.push_back(device.sku + " " + device.matrix_unit);
  }
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("Future (sm_130) is unknown"));
  EXPECT_THAT(found, ElementsAre("sm_90a-114 hopper", "sm_86-114 ampere", "sm_80-114 portable",
                                 "sm_100-114 blackwell", "sm_100-114 blackwell"));
  EXPECT_EQ(runtime::open_device(kHopper).info().driver, "CUDA 12.4");
  EXPECT_EQ(runtime::open_device(kHopper).info().l2_bytes, 50 << 20);
  EXPECT_EQ(runtime::open_device(kHopper).info().bytes_per_microsecond, 3'352'320);
  for (const auto& [index, words] : {std::pair{3, "needs sm_80"}, {6, "shows 6 devices"}}) {
    const DeviceId id{DeviceKind::Cuda, index};
    EXPECT_THAT([&] { runtime::open_device(id); }, fails_with(ErrorKind::Environment, words));
  }
}

TEST_F(Cuda, LaunchesOnTheTensorsDeviceWhicheverIsCurrent) {
  std::vector<std::string> ran_on;
  stand_in::on_launch = [&](const CUlaunchConfig&, CUfunction function, void**) {
    ran_on.emplace_back(function->context->name);
  };
  const Case item = activation(64);
  const int64_t compiles = counter("compiles");
  launch(item, kOrin);
  CUcontext orin = nullptr;
  cuDevicePrimaryCtxRetain(&orin, kOrin.index);
  cuCtxPushCurrent(orin);
  launch(item, kHopper);
  launch(item, kOrin);
  CUcontext current = nullptr;
  cuCtxPopCurrent(&current);
  EXPECT_EQ(current, orin);
  EXPECT_THAT(ran_on, ElementsAre("Orin", "Hopper", "Orin"));
  EXPECT_EQ(counter("compiles"), compiles + 2) << "another target is a miss";
}

TEST_F(Cuda, GpusOfOneTargetDontShareTheDriversCubins) {
  launch(activation(88), kB300);
  EXPECT_NO_THROW(launch(activation(88), kB200));
}

TEST_F(Cuda, ABundlesCubinServesItsOwnGenerationOnly) {
  try {
    codegen::ptx_assembler();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  write_bundle(path("bundle"), {activation(96)}, std::array<std::string, 2>{"sm_80", "sm_100"});
  const ScopedVariable bundle("ISOBIT_BUNDLE", path("bundle"));
  const int64_t hits = counter("bundle_hits");
  launch(activation(96), kB300);
  EXPECT_EQ(counter("bundle_hits"), hits + 1);
  launch(activation(96), kFuture);
  EXPECT_EQ(counter("bundle_hits"), hits + 1) << "it has sm_80's target, but can't load its cubins";
}

TEST_F(Cuda, AShapeFirstSeenInAGlobalCaptureLeavesItValid) {
  runtime::Device& device = runtime::open_device(kHopper);
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, kHopper.index);
  const cuda::ContextScope scope(context);
  auto* stream = static_cast<CUstream>(device.create_stream());
  CUstream launched_on = nullptr;
  stand_in::on_launch = [&](const CUlaunchConfig& config, CUfunction, void**) {
    launched_on = config.hStream;
  };
  cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_TRUE(device.is_capturing(stream));
  launch(activation(72), kHopper, stream);
  CUgraph graph = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
  EXPECT_EQ(launched_on, stream);
  cuGraphDestroy(graph);
  device.destroy_stream(stream);
}

TEST_F(Cuda, DescribesTensorsOfBytesToTheCopyEngine) {
  runtime::Device& device = runtime::open_device(kHopper);
  const codegen::Step step{.unit = {"k"}, .arguments = {{codegen::Argument::TensorMap}}};
  const auto function = device.load(device.assemble({codegen::Code::Ptx, "text"}), step);
  const codegen::ResolvedTensorMap view{
      reinterpret_cast<char*>(4096), 1, 3, {192, 30, 4}, {1, 192, 5760}, {128, 64, 1}};
  const std::array<uint64_t, 1> words{reinterpret_cast<uint64_t>(&view)};
  stand_in::TensorMap map{};
  stand_in::on_launch = [&](const CUlaunchConfig&, CUfunction, void** parameters) {
    std::memcpy(&map, parameters[0], sizeof map);
  };
  device.launch({*function, step, 1, words}, nullptr);
  EXPECT_EQ(map.type, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  EXPECT_THAT(map.strides, ElementsAre(192, 5760, 0, 0));
  EXPECT_THAT(map.box, ElementsAre(128, 64, 1, 0, 0));
}

TEST_F(Cuda, PassesClustersOverlapSharedMemoryAndTensorMaps) {
  runtime::Device& device = runtime::open_device(kHopper);
  const codegen::Step step{.unit = {"k"},
                           .arguments = {{codegen::Argument::Size}, {codegen::Argument::TensorMap}},
                           .threads = 384,
                           .shared_bytes = 200 << 10,
                           .cluster = 2};
  const auto function = device.load(device.assemble({codegen::Code::Ptx, "text"}), step);
  const codegen::ResolvedTensorMap view{
      reinterpret_cast<char*>(4096), 2, 3, {200, 30, 4}, {2, 400, 12'000}, {64, 128, 1}};
  const std::array<uint64_t, 2> words{77, reinterpret_cast<uint64_t>(&view)};
  std::vector<unsigned> overlaps;
  stand_in::on_launch = [&](const CUlaunchConfig& config, CUfunction, void** parameters) {
    EXPECT_THAT((std::array{config.gridDimX, config.blockDimX, config.sharedMemBytes}),
                ElementsAre(6, 384, 200 << 10));
    EXPECT_EQ(config.attrs[0].id, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    const auto& cluster = config.attrs[0].value.clusterDim;
    EXPECT_THAT((std::array{cluster.x, cluster.y, cluster.z}), ElementsAre(2, 1, 1));
    overlaps.push_back(config.numAttrs == 2 &&
                       config.attrs[1].id ==
                           CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                       config.attrs[1].value.programmaticStreamSerializationAllowed == 1);
    EXPECT_EQ(*static_cast<uint64_t*>(parameters[0]), 77);
    stand_in::TensorMap map{};
    std::memcpy(&map, parameters[1], sizeof map);
    EXPECT_EQ(map.base, view.base);
    EXPECT_EQ(map.type, CU_TENSOR_MAP_DATA_TYPE_UINT16);
    EXPECT_EQ(map.swizzle, CU_TENSOR_MAP_SWIZZLE_128B);
    EXPECT_EQ(map.promotion, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    EXPECT_THAT(map.extents, ElementsAre(200, 30, 4, 0, 0));
    EXPECT_THAT(map.strides, ElementsAre(400, 12'000, 0, 0));
    EXPECT_THAT(map.box, ElementsAre(64, 128, 1, 0, 0));
  };
  for (const bool enabled : {false, true}) {
    set_launch_overlap(enabled);
    device.launch({*function, step, 6, words}, nullptr);
  }
  EXPECT_THAT(overlaps, ElementsAre(false, true));
}

TEST_F(Cuda, TheDriverAcceptsTheLaunchesOfALargeMoe) {
  if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  const Case moe{
      Kernel::load("moe"),
      {{{"T", 4096}, {"S", 8}, {"E", 128}, {"H", 2048}, {"I", 768}}, {{"F", DType::BF16}}}};
  unsigned most_shared_bytes = 0;
  stand_in::on_launch = [&](const CUlaunchConfig& config, CUfunction, void**) {
    most_shared_bytes = std::max(most_shared_bytes, config.sharedMemBytes);
  };
  launch(moe, kHopper);
  EXPECT_GT(most_shared_bytes, 48 << 10);
}

TEST_F(Cuda, MemoryAndRecordingsLeaveNothingBehind) {
  runtime::Device& device = runtime::open_device(kHopper);
  const int live = stand_in::live_objects();
  {
    const runtime::Buffer buffer(device, 4);
    std::string bytes = "ab??";
    device.fill(buffer.data(), 'z', 4, nullptr);
    device.upload(buffer.data(), bytes.data(), 2, nullptr);
    device.copy(buffer.data() + 3, buffer.data(), 1, nullptr);
    device.download(bytes.data(), buffer.data(), 4, nullptr);
    EXPECT_EQ(bytes, "abza");
    EXPECT_THAT([&] { runtime::Buffer(device, size_t{1} << 40).data(); },
                fails_with(ErrorKind::OutOfMemory, "1099511627776 bytes"));
    EXPECT_EQ(
        device.record([](void* stream) { launch(activation(80), kHopper, stream); })->replay(),
        250);
    EXPECT_THAT([&] { device.record([](void*) { Kernel::load("none"); }); },
                fails_with(ErrorKind::Argument, "none"));
  }
  EXPECT_EQ(stand_in::live_objects(), live);
}

TEST_F(Cuda, AChildForkedAfterTheDriverStartedIsToldWhy) {
  launch(activation(64), kHopper);
  EXPECT_TRUE(Forked([] {
                EXPECT_THAT([] { launch(activation(64), kHopper); },
                            fails_with(ErrorKind::Environment, "forked after CUDA has started"));
              }).passes());
}

}  // namespace
}  // namespace isobit::testing
