// A backend finds and opens the devices of one kind.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "runtime/devices/device.h"

namespace isobit::runtime {

// Its functions throw ErrorKind::Environment, with the cause and the remedy, if the driver is
// missing or won't start.
struct Backend {
  DeviceKind kind;
  std::string_view driver_name;
  std::string (*driver_version)();  // Null for the host.
  int (*device_count)();
  std::unique_ptr<Device> (*open)(int index);
};

Backend cuda_backend();
Backend hip_backend();
Backend host_backend();

}  // namespace isobit::runtime
