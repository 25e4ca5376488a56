// The host as a device: a launch runs at once, on the thread pool.
#include <cpuid.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "codegen/toolchains/host_module.h"
#include "runtime/devices/backend.h"
#include "support/error.h"
#include "support/text.h"
#include "support/thread_pool.h"

namespace isobit::runtime {
namespace {

std::string processor_name() {
  constexpr unsigned kFirstBrandLeaf = 0x80000002;
  std::array<unsigned, 13> words{};
  for (unsigned leaf = 0; leaf < 3; ++leaf) {
    unsigned* part = &words[4 * leaf];
    if (!__get_cpuid(kFirstBrandLeaf + leaf, part, part + 1, part + 2, part + 3)) return "CPU";
  }
  return std::string(trim(reinterpret_cast<const char*>(words.data())));
}

DeviceInfo describe_host() {
  Target target = find_target("host");
  target.processors = thread_count();
  return {
      .name = processor_name(),
      .target = target,
      .memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
      .l2_bytes = std::max({sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE), 0L})};
}

struct LoadedObject : Function {
  LoadedObject(std::string_view object, std::string_view symbol) : module(object, symbol) {}

  codegen::HostModule module;
};

class HostDevice : public Device {
 public:
  HostDevice() : Device(describe_host()) {}

  std::unique_ptr<Function> load(const codegen::Code& code, const codegen::Step& step) override {
    ISOBIT_ASSERT(code.format == codegen::Code::HostObject);
    return std::make_unique<LoadedObject>(code.bytes, step.unit.symbol);
  }

  void launch(const Launch& launch, Stream /*stream*/) override {
    const auto function = reinterpret_cast<codegen::HostFunction>(
        static_cast<const LoadedObject&>(launch.function).module.function());
    parallel_for(launch.blocks, 1, [&](int64_t first, int64_t last) {
      function(launch.arguments.data(), first, last);
    });
  }
};

}  // namespace

Backend host_backend() {
  return {.kind = DeviceKind::Cpu,
          .driver_name = "host",
          .device_count = [] { return 1; },
          .open = [](int) -> std::unique_ptr<Device> { return std::make_unique<HostDevice>(); }};
}

}  // namespace isobit::runtime
