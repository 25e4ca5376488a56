#include "runtime/devices/cuda_driver.h"

#include "support/error.h"
#include "support/shared_library.h"

namespace isobit::runtime::cuda {
namespace {

constexpr int kOldestDriver = 12000;

Driver load() {
  const auto library = SharedLibrary::open({"libcuda.so.1"});
  if (!library) {
    fail(ErrorKind::Environment,
         "there is no libcuda.so.1; install NVIDIA's driver, or pass the GPU to this container");
  }
  Driver api;
  library->require(api.version, "cuDriverGetVersion");
  int version = 0;
  if (api.version(&version) == 0 && version < kOldestDriver) {
    fail(ErrorKind::Environment, "NVIDIA's driver is for CUDA {}; install one for CUDA 12 or later",
         version / 1000);
  }
#define ISOBIT_RESOLVE(member, symbol, parameters) library->require(api.member, #symbol);
  ISOBIT_CUDA_FUNCTIONS(ISOBIT_RESOLVE)
#undef ISOBIT_RESOLVE
  return api;
}

const Driver& loaded() {
  static const Driver api = load();
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver& started = []() -> const Driver& {
    check(loaded().init(0), "start");
    return loaded();
  }();
  return started;
}

void fail_with(Result result, std::string_view action) {
  const char* name = nullptr;
  const char* text = nullptr;
  loaded().error_name(result, &name);
  loaded().error_text(result, &text);
  fail(result == kOutOfMemory ? ErrorKind::OutOfMemory : ErrorKind::Environment,
       "CUDA can't {}: {} ({}){}", action, text ? text : "unknown error",
       name ? name : std::to_string(result),
       result == kNotInitialized ? "; a process forked after CUDA has started can't use it" : "");
}

// If the push fails, so does the call that needed it, and that one is reported.
ContextScope::ContextScope(Handle context) noexcept {
  Handle current = nullptr;
  driver().current_context(&current);
  if (current != context) pushed_ = driver().push_context(context) == 0;
}

ContextScope::~ContextScope() {
  Handle popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

}  // namespace isobit::runtime::cuda
