// An NVIDIA GPU as a device. It uses the primary context, which PyTorch and CUDA's runtime share.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "codegen/executable.h"
#include "runtime/devices/backend.h"
#include "runtime/devices/cuda_driver.h"
#include "runtime/devices/gpu_device.h"
#include "support/error.h"
#include "support/log.h"

namespace isobit::runtime {
namespace cuda {
namespace {

constexpr int kOldestArchitecture = 80;

int attribute(int device, int which) {
  int value = 0;
  check(driver().device_attribute(&value, which, device), "describe a GPU");
  return value;
}

std::string driver_version() {
  int version = 0;
  check(driver().version(&version), "tell its version");
  return fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
}

// A binary runs on the later GPUs of its generation. Any later generation takes PTX, but has a
// matrix unit that we have no model of.
Target target_for(int version, std::string_view name) {
  if (version < kOldestArchitecture) {
    fail(ErrorKind::Environment, "{} is sm_{}; isobit needs sm_{} or later", name, version,
         kOldestArchitecture);
  }
  Target best = find_target("sm_80");
  best.unit = MatrixUnit::Portable;
  for (const Target& known : known_targets()) {
    const bool same_generation =
        known.vendor == Vendor::Nvidia && known.version / 10 == version / 10;
    if (same_generation && known.version <= version) best = known;
  }
  if (best.unit == MatrixUnit::Portable) {
    warn_once(name, fmt::format("the matrix unit of {} (sm_{}) is unknown, so `dot` takes the slow "
                                "portable route there",
                                name, version));
  }
  return best;
}

// The bus moves data on both edges of its clock.
double rated_bytes_per_microsecond(int device) {
  int kilohertz = 0;
  int bits = 0;
  const bool is_known = driver().device_attribute(&kilohertz, kMemoryKilohertz, device) == 0 &&
                        driver().device_attribute(&bits, kMemoryBusBits, device) == 0;
  return is_known ? 2 * (kilohertz / 1e3) * (bits / 8.0) : 0;
}

DeviceInfo describe(int index, int device) {
  std::array<char, 256> name{};
  check(driver().device_name(name.data(), name.size() - 1, device), "name a GPU");
  size_t memory = 0;
  check(driver().device_memory(&memory, device), "describe a GPU");
  const int capability = 10 * attribute(device, kMajorVersion) + attribute(device, kMinorVersion);
  Target target = target_for(capability, name.data());
  target.processors = attribute(device, kProcessorCount);
  target.shared_bytes = attribute(device, kSharedBytesOptIn);
  return {.id = {DeviceKind::Cuda, index},
          .name = name.data(),
          .target = target,
          .driver = driver_version(),
          .memory_bytes = static_cast<int64_t>(memory),
          .l2_bytes = attribute(device, kL2Bytes),
          .bytes_per_microsecond = rated_bytes_per_microsecond(device),
          .compute_capability = capability};
}

std::string link(const std::string& ptx) {
  const Driver& api = driver();
  std::array<char, 4096> errors{};
  std::array options{kErrorLogBuffer, kErrorLogBytes};
  std::array<void*, 2> values{errors.data(), reinterpret_cast<void*>(errors.size() - 1)};
  Handle state = nullptr;
  check(api.create_link(options.size(), options.data(), values.data(), &state), "start its linker");
  const std::unique_ptr<void, Result (*)(Handle)> owner(state, api.destroy_link);
  void* cubin = nullptr;
  size_t bytes = 0;
  Result result = api.add_to_link(state, kPtxInput, ptx.c_str(), ptx.size() + 1, "kernel.ptx", 0,
                                  nullptr, nullptr);
  if (result == 0) result = api.complete_link(state, &cubin, &bytes);
  if (result != 0) fail_with(result, fmt::format("assemble a kernel [{}]", errors.data()));
  return {static_cast<const char*>(cubin), bytes};
}

void encode(TensorMap& map, const codegen::ResolvedTensorMap& view) {
  std::array<uint64_t, 5> extents{};
  std::array<uint64_t, 5> strides{};
  std::array<uint32_t, 5> box{};
  constexpr std::array<uint32_t, 5> kUnitSteps{1, 1, 1, 1, 1};
  std::copy_n(view.extents, view.rank, extents.begin());
  std::copy_n(view.strides, view.rank, strides.begin());
  std::copy_n(view.box, view.rank, box.begin());
  const int type = kTensorMapTypes[std::countr_zero(static_cast<uint64_t>(view.element_bytes))];
  // The innermost stride is implied. The zeros ask for no interleaving, and zeros out of bounds.
  check(
      driver().encode_tensor_map(&map, type, view.rank, view.base, extents.data(), &strides[1],
                                 box.data(), kUnitSteps.data(), 0, kSwizzle128, kPromoteL2By256, 0),
      "describe a tensor to its copy engine");
}

struct LoadedFunction : Function {
  Handle handle = nullptr;
};

class Context {
 public:
  explicit Context(int device) : device_(device) {}

  static const Driver& api() { return driver(); }
  static void check(Result result, std::string_view action) { cuda::check(result, action); }

  // A context takes hundreds of megabytes, so merely listing a GPU doesn't make one. Threads that
  // race here retain the same one.
  ContextScope enter() {
    Handle context = context_.load(std::memory_order_acquire);
    if (!context) {
      check(api().retain_context(&context, device_), "open a GPU");
      context_.store(context, std::memory_order_release);
    }
    return ContextScope(context);
  }

 private:
  int device_;
  std::atomic<Handle> context_ = nullptr;
};

class CudaDevice : public GpuDevice<Context> {
 public:
  CudaDevice(int index, int device) : GpuDevice(describe(index, device), device) {}

  codegen::Code assemble(codegen::Code code) override {
    if (code.format != codegen::Code::Ptx) return code;
    const RelaxedCapture relaxed;
    const ContextScope scope = enter();
    return {codegen::Code::Cubin, link(code.bytes)};
  }

  std::unique_ptr<Function> load(const codegen::Code& code, const codegen::Step& step) override {
    const RelaxedCapture relaxed;
    const ContextScope scope = enter();
    Handle module = nullptr;
    if (const Result result = api().load_module(&module, code.bytes.c_str())) {
      fail_with(result, fmt::format("load {} (the driver is for {}, and can't load code from a "
                                    "later major version's compiler)",
                                    step.unit.symbol, info().driver));
    }
    auto function = std::make_unique<LoadedFunction>();
    check(api().get_function(&function->handle, module, step.unit.symbol.c_str()), "find a kernel");
    if (step.shared_bytes > 0) {
      check(
          api().set_function_attribute(function->handle, kMaxDynamicSharedBytes, step.shared_bytes),
          "give a kernel its shared memory");
    }
    return function;
  }

  void launch(const Launch& launch, Stream stream) override {
    const codegen::Step& step = launch.step;
    if (launch.blocks > INT32_MAX) {
      fail(ErrorKind::Argument, "{} would need {} blocks, and a GPU has 2^31 - 1; split the call",
           step.unit.symbol, launch.blocks);
    }
    const ContextScope scope = enter();
    std::array<void*, kMaxLaunchArguments> parameters;
    std::array<TensorMap, kMaxTensorMaps> maps;
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      parameters[i] = const_cast<uint64_t*>(&launch.arguments[i]);
      if (step.arguments[i].kind != codegen::Argument::TensorMap) continue;
      TensorMap& map = maps[step.arguments[i].index];
      encode(map, *reinterpret_cast<const codegen::ResolvedTensorMap*>(launch.arguments[i]));
      parameters[i] = &map;
    }
    std::array<LaunchAttribute, 2> attributes;
    LaunchConfig config{.grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                        .block = {static_cast<unsigned>(step.threads), 1, 1},
                        .shared_bytes = static_cast<unsigned>(step.shared_bytes),
                        .stream = stream,
                        .attributes = attributes.data()};
    if (step.cluster > 1) {
      attributes[config.attribute_count++] = {kClusterDimension,
                                              {static_cast<unsigned>(step.cluster), 1, 1}};
    }
    if (target().overlaps_launches() && launch_overlap()) {
      attributes[config.attribute_count++] = {kProgrammaticSerialization, {1}};
    }
    const Handle function = static_cast<const LoadedFunction&>(launch.function).handle;
    if (const Result result = api().launch(&config, function, parameters.data(), nullptr)) {
      fail_with(result, "launch " + step.unit.symbol);
    }
  }
};

int device_count() {
  int count = 0;
  check(driver().device_count(&count), "count its GPUs");
  return count;
}

std::unique_ptr<Device> open(int index) {
  int device = 0;
  check(driver().get_device(&device, index), "find a GPU");
  return std::make_unique<CudaDevice>(index, device);
}

}  // namespace
}  // namespace cuda

Backend cuda_backend() {
  return {DeviceKind::Cuda, "CUDA driver", cuda::driver_version, cuda::device_count, cuda::open};
}

}  // namespace isobit::runtime
