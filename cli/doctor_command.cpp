// isobit doctor: what this machine has, and what it lacks.

#include "command.h"
#include "isobit/system.h"
#include "listing.h"

namespace isobit::cli {
namespace {

ExitStatus run_doctor(const Arguments& arguments) {
  Listing found{"devices", {"device", "name", "sku", "matrix_unit", "memory_mib", "driver"}};
  for (const DeviceDescription& device : devices()) {
    found.rows.push_back({to_string(device.id), device.name, device.sku, device.matrix_unit,
                          device.memory_bytes >> 20, device.driver});
  }
  Listing parts{"components", {"component", "found", "detail"}};
  parts.rows.push_back({"isobit", true, std::string(version())});
  for (const Component& part : components()) {
    parts.rows.push_back({part.name, part.found, part.detail});
  }
  const std::string folder = cache_folder();
  parts.rows.push_back(
      {"cache", !folder.empty(), folder.empty() ? "set ISOBIT_CACHE_DIR or HOME" : folder});
  print({found, parts}, arguments.has("--json"));
  return kFine;
}

const Registration kDoctor({"doctor",
                            "Show the devices, compilers and cache, and what is missing",
                            {json_option()},
                            run_doctor});

}  // namespace
}  // namespace isobit::cli
