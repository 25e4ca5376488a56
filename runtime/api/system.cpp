// The devices and compilers of this machine.
#include "isobit/system.h"

#include <array>
#include <atomic>

#include "codegen/toolchains/amd_tools.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "runtime/devices/backend.h"
#include "runtime/loading/build_id.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"

namespace isobit {
namespace {

// The best first.
auto backends() {
  return std::array{runtime::cuda_backend(), runtime::hip_backend(), runtime::host_backend()};
}

std::unique_ptr<runtime::Device> make_device(DeviceId id) {
  for (const runtime::Backend& backend : backends()) {
    if (backend.kind != id.kind) continue;
    const int count = backend.device_count();
    if (id.index >= 0 && id.index < count) return backend.open(id.index);
    fail(ErrorKind::Environment, "there is no {}: the {} shows {}", to_string(id),
         backend.driver_name, count_of(count, "device", "devices"));
  }
  fail(ErrorKind::Environment, "isobit has no backend for {}", to_string(id));
}

int count_devices(const runtime::Backend& backend) {
  try {
    return backend.device_count();
  } catch (const Error& error) {
    log(LogLevel::Info, "{}", error.what());
    return 0;
  }
}

Component probe(std::string_view name, std::string (*describe)()) {
  try {
    return {std::string(name), true, describe()};
  } catch (const Error& error) {
    return {std::string(name), false, error.what()};
  }
}

std::atomic<bool>& overlap_switch() {
  static std::atomic<bool> enabled = flag_variable("ISOBIT_PDL", true);
  return enabled;
}

}  // namespace

runtime::Device& runtime::open_device(DeviceId id) {
  // Never destroyed: the driver may be gone by the time that the process's destructors run.
  static auto& opened = *new OnceMap<std::pair<DeviceKind, int>, std::unique_ptr<Device>>;
  if (id.kind == DeviceKind::Cpu) id.index = 0;
  return *opened.get({id.kind, id.index}, [&] { return make_device(id); });
}

bool runtime::launch_overlap() { return overlap_switch().load(std::memory_order_relaxed); }

void set_launch_overlap(bool enabled) { overlap_switch() = enabled; }

std::string_view version() { return runtime::release(); }

std::vector<DeviceDescription> devices() {
  std::vector<DeviceDescription> list;
  for (const runtime::Backend& backend : backends()) {
    for (int index = 0, count = count_devices(backend); index < count; ++index) {
      try {
        const runtime::DeviceInfo& info = runtime::open_device({backend.kind, index}).info();
        list.push_back({info.id, info.name, std::string(info.target.name),
                        runtime::sku_of(info.target), std::string(name_of(info.target.unit)),
                        info.driver, info.memory_bytes});
      } catch (const Error& error) {
        warn_once(error.what(), error.what());
      }
    }
  }
  return list;
}

DeviceId best_device() { return devices().front().id; }

std::vector<Component> components() {
  std::vector<Component> list;
  for (const runtime::Backend& backend : backends()) {
    if (backend.driver_version) list.push_back(probe(backend.driver_name, backend.driver_version));
  }
  list.push_back(probe("NVRTC", codegen::usable_nvrtc_version));
  list.push_back(probe("PTX assembler", codegen::ptx_assembler));
  list.push_back(probe("hipRTC", codegen::hiprtc_version));
  return list;
}

}  // namespace isobit
