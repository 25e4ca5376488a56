#include "runtime/devices/hip_driver.h"

#include "codegen/toolchains/amd_tools.h"
#include "support/error.h"
#include "support/shared_library.h"

namespace isobit::runtime::hip {
namespace {

constexpr int kVersionsPerMajor = 10'000'000;
constexpr int kOldestMajor = 6;

Driver load() {
  const auto library = SharedLibrary::open(codegen::rocm_library_candidates("amdhip64"));
  if (!library) {
    fail(ErrorKind::Environment,
         "there is no libamdhip64 in this process, under ROCM_PATH, on the library path or in "
         "/opt/rocm; an AMD GPU needs ROCm {} or later",
         kOldestMajor);
  }
  Driver api;
  library->require(api.version, "hipRuntimeGetVersion");
  int version = 0;
  if (api.version(&version) == 0 && version / kVersionsPerMajor < kOldestMajor) {
    fail(ErrorKind::Environment, "{} is from ROCm {}; install ROCm {} or later", library->name(),
         version / kVersionsPerMajor, kOldestMajor);
  }
#define ISOBIT_RESOLVE(member, symbol, parameters) library->require(api.member, #symbol);
  ISOBIT_HIP_FUNCTIONS(ISOBIT_RESOLVE)
#undef ISOBIT_RESOLVE
  library->require(api.error_name, "hipGetErrorName");
  library->require(api.error_text, "hipGetErrorString");
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load();
  return api;
}

void check(Result result, std::string_view action) {
  if (result == 0) return;
  const Driver& api = driver();
  // HIP keeps the thread's last error, and PyTorch would take it for one of its own.
  api.clear_error();
  fail(result == kOutOfMemory ? ErrorKind::OutOfMemory : ErrorKind::Environment,
       "HIP can't {}: {} ({})", action, api.error_text(result), api.error_name(result));
}

}  // namespace isobit::runtime::hip
