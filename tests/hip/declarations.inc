// Compiles only if hip_driver.h, hiprtc.h and the stand-in agree with HIP's headers.
#define __HIP_DISABLE_CPP_FUNCTIONS__  // Overloads, which would hide the functions' types.
#include <hip/hip_runtime_api.h>
#ifdef WITH_HIPRTC
#include <hip/hiprtc.h>
#endif

#include <type_traits>

#include "codegen/toolchains/hiprtc.h"
#include "runtime/devices/gpu_device.h"
#include "runtime/devices/hip_driver.h"
#include "tests/hip/errors.h"

using namespace isobit::runtime;
using namespace isobit::runtime::hip;

// Whether a caller may pass the one for the other. A void* of ours stands for any pointer.
template <typename Ours, typename Theirs>
constexpr bool passes_as() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using Target = std::remove_pointer_t<Ours>;
    if constexpr (std::is_void_v<Target>) {
      return true;
    } else {
      return passes_as<Target, std::remove_pointer_t<Theirs>>();
    }
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  }
}

template <typename... Ours, typename Status, typename... Theirs>
constexpr bool agree(int (*)(Ours...), Status (*)(Theirs...)) {
  return std::is_enum_v<Status> && passes_as<int, Status>() && (passes_as<Ours, Theirs>() && ...);
}

static_assert(!passes_as<int*, size_t*>() && !passes_as<size_t, void*>());

#define CHECK_FUNCTION(member, symbol, parameters) static_assert(agree(Driver().member, &::symbol));
ISOBIT_HIP_FUNCTIONS(CHECK_FUNCTION)
static_assert(std::is_same_v<decltype(hipGetErrorName), const char*(hipError_t)>);
static_assert(std::is_same_v<decltype(hipGetErrorString), const char*(hipError_t)>);

#ifdef WITH_HIPRTC
#define CHECK_HIPRTC(member, symbol, parameters) \
  static_assert(agree(isobit::codegen::HiprtcFunctions().member, &::symbol));
ISOBIT_HIPRTC_FUNCTIONS(CHECK_HIPRTC)
static_assert(std::is_same_v<decltype(hiprtcGetErrorString), const char*(hiprtcResult)>);
static_assert(HIPRTC_SUCCESS == 0);
static_assert(isobit::codegen::kHiprtcOutOfMemory == HIPRTC_ERROR_OUT_OF_MEMORY);
#endif

#define CHECK_ERROR(name, code) static_assert(name == code);
ISOBIT_HIP_ERRORS(CHECK_ERROR)
static_assert(kOutOfMemory == hipErrorOutOfMemory && kNoDevice == hipErrorNoDevice);

static_assert(kL2Bytes == hipDeviceAttributeL2CacheSize);
static_assert(kProcessorCount == hipDeviceAttributeMultiprocessorCount);
static_assert(kSharedBytes == hipDeviceAttributeMaxSharedMemoryPerBlock);
static_assert(kNonBlockingStream == hipStreamNonBlocking);
static_assert(kThreadLocalCapture == hipStreamCaptureModeThreadLocal);
static_assert(kRelaxedCapture == hipStreamCaptureModeRelaxed);
static_assert(hipStreamCaptureStatusNone == 0 && hipEventDefault == 0);
static_assert(HIP_VERSION / 10'000'000 == HIP_VERSION_MAJOR);

#define CHECK_FIELD(ours, theirs)                                                  \
  static_assert(offsetof(Properties, ours) == offsetof(hipDeviceProp_t, theirs) && \
                sizeof(Properties::ours) == sizeof(hipDeviceProp_t::theirs))
static_assert(std::is_same_v<hipDeviceProp_t, hipDeviceProp_tR0600>);
static_assert(sizeof(Properties) == sizeof(hipDeviceProp_t));
CHECK_FIELD(name, name);
CHECK_FIELD(memory_bytes, totalGlobalMem);
CHECK_FIELD(architecture, gcnArchName);
