// An AMD GPU as a device.
#include <array>

#include "runtime/devices/backend.h"
#include "runtime/devices/gpu_device.h"
#include "runtime/devices/hip_driver.h"
#include "support/error.h"

namespace isobit::runtime {
namespace hip {
namespace {

int attribute(int device, int which) {
  int value = 0;
  check(driver().device_attribute(&value, which, device), "describe a GPU");
  return value;
}

std::string driver_version() {
  int version = 0;
  check(driver().version(&version), "tell its version");
  return fmt::format("HIP {}.{}", version / 10'000'000, version / 100'000 % 100);
}

// Code for one AMD architecture runs on no other.
Target target_for(std::string_view architecture, std::string_view name) {
  std::string known;
  for (const Target& target : known_targets()) {
    if (target.vendor != Vendor::Amd) continue;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", target.name);
    if (target.name == architecture) return target;
  }
  fail(ErrorKind::Environment, "{} is {}, and isobit's AMD targets are {}", name, architecture,
       known);
}

DeviceInfo describe(int device) {
  Properties properties{};
  check(driver().device_properties(&properties, device), "describe a GPU");
  const std::string_view with_features = properties.architecture;
  Target target = target_for(with_features.substr(0, with_features.find(':')), properties.name);
  target.processors = attribute(device, kProcessorCount);
  target.shared_bytes = attribute(device, kSharedBytes);
  // From gfx942 on there is a further cache behind L2, which HIP doesn't report.
  const int64_t infinity_cache = target.version >= 0x942 ? 256 << 20 : 0;
  return {.id = {DeviceKind::Hip, device},
          .name = properties.name,
          .target = target,
          .driver = driver_version(),
          .memory_bytes = static_cast<int64_t>(properties.memory_bytes),
          .l2_bytes = std::max<int64_t>(attribute(device, kL2Bytes), infinity_cache)};
}

// Makes a GPU current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(driver().current_device(&previous_), "tell the current GPU");
    if (previous_ != device_) check(driver().set_device(device_), "choose a GPU");
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != device_) driver().set_device(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

class Context {
 public:
  explicit Context(int device) : device_(device) {}

  static const Driver& api() { return driver(); }
  static void check(Result result, std::string_view action) { hip::check(result, action); }
  DeviceScope enter() const { return DeviceScope(device_); }

 private:
  int device_;
};

struct LoadedFunction : Function {
  std::string image;  // HIP keeps a pointer into it.
  Handle handle = nullptr;
};

class HipDevice : public GpuDevice<Context> {
 public:
  explicit HipDevice(int device) : GpuDevice(describe(device), device) {}

  std::unique_ptr<Function> load(const codegen::Code& code, const codegen::Step& step) override {
    ISOBIT_ASSERT(code.format == codegen::Code::Hsaco);
    const RelaxedCapture relaxed;
    const DeviceScope scope = enter();
    Handle module = nullptr;
    auto function = std::make_unique<LoadedFunction>();
    function->image = code.bytes;
    check(api().load_module(&module, function->image.data()), "load " + step.unit.symbol);
    check(api().get_function(&function->handle, module, step.unit.symbol.c_str()), "find a kernel");
    return function;
  }

  void launch(const Launch& launch, Stream stream) override {
    const codegen::Step& step = launch.step;
    // HIP doesn't check this while it captures a graph.
    if (launch.blocks > std::min<int64_t>(INT32_MAX, UINT32_MAX / step.threads)) {
      fail(ErrorKind::Argument,
           "{} would need {} blocks of {} threads, and HIP launches fewer than 2^32 threads; "
           "split the call",
           step.unit.symbol, launch.blocks, step.threads);
    }
    const DeviceScope scope = enter();
    std::array<void*, kMaxLaunchArguments> parameters;
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      parameters[i] = const_cast<uint64_t*>(&launch.arguments[i]);
    }
    const Handle function = static_cast<const LoadedFunction&>(launch.function).handle;
    const Result result = api().launch(function, launch.blocks, 1, 1, step.threads, 1, 1,
                                       step.shared_bytes, stream, parameters.data(), nullptr);
    if (result != 0) check(result, "launch " + step.unit.symbol);
  }
};

int device_count() {
  int count = 0;
  const Result result = driver().device_count(&count);
  if (result != kNoDevice) check(result, "count its GPUs");
  return result == 0 ? count : 0;
}

std::unique_ptr<Device> open(int index) { return std::make_unique<HipDevice>(index); }

}  // namespace
}  // namespace hip

Backend hip_backend() {
  return {DeviceKind::Hip, "HIP runtime", hip::driver_version, hip::device_count, hip::open};
}

}  // namespace isobit::runtime
