// The part of HIP's API that isobit uses, declared here so that building needs no ROCm. tests/hip
// checks every declaration against hip_runtime_api.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace isobit::runtime::hip {

using Result = int;
using Handle = void*;  // A module, function, stream, event or graph, or a device address.

inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNoDevice = 100;

inline constexpr int kL2Bytes = 19;
inline constexpr int kProcessorCount = 63;
inline constexpr int kSharedBytes = 74;

// hipDeviceProp_t, as it has been since ROCm 6.
struct Properties {
  char name[256];
  std::byte unused_identity[32];
  size_t memory_bytes;
  std::byte unused_limits[864];
  char architecture[256];  // "gfx942:sramecc+:xnack-"
  std::byte unused_features[56];
};

// X(member, symbol, parameters). All of them are in ROCm 6.0.
// clang-format off
#define ISOBIT_HIP_FUNCTIONS(X)                                                                    \
  X(version, hipRuntimeGetVersion, (int* version))                                                 \
  X(device_count, hipGetDeviceCount, (int* count))                                                 \
  X(device_properties, hipGetDevicePropertiesR0600, (Properties* properties, int device))          \
  X(device_attribute, hipDeviceGetAttribute, (int* value, int attribute, int device))              \
  X(current_device, hipGetDevice, (int* device))                                                   \
  X(set_device, hipSetDevice, (int device))                                                        \
  X(clear_error, hipGetLastError, ())                                                              \
  X(allocate, hipMalloc, (Handle* memory, size_t bytes))                                           \
  X(release, hipFree, (Handle memory))                                                             \
  X(upload, hipMemcpyHtoDAsync, (Handle to, const void* from, size_t bytes, Handle stream))        \
  X(download, hipMemcpyDtoHAsync, (void* to, const void* from, size_t bytes, Handle stream))       \
  X(copy, hipMemcpyDtoDAsync, (Handle to, const void* from, size_t bytes, Handle stream))          \
  X(fill, hipMemsetD8Async, (Handle to, uint8_t byte, size_t bytes, Handle stream))                \
  X(create_stream, hipStreamCreateWithFlags, (Handle* stream, unsigned flags))                     \
  X(destroy_stream, hipStreamDestroy, (Handle stream))                                             \
  X(synchronize, hipStreamSynchronize, (Handle stream))                                            \
  X(capture_status, hipStreamIsCapturing, (Handle stream, int* status))                            \
  X(begin_capture, hipStreamBeginCapture, (Handle stream, int mode))                               \
  X(end_capture, hipStreamEndCapture, (Handle stream, Handle* graph))                              \
  X(exchange_capture_mode, hipThreadExchangeStreamCaptureMode, (int* mode))                        \
  X(instantiate, hipGraphInstantiateWithFlags, (Handle* ready, Handle graph, uint64_t flags))      \
  X(upload_graph, hipGraphUpload, (Handle ready, Handle stream))                                   \
  X(launch_graph, hipGraphLaunch, (Handle ready, Handle stream))                                   \
  X(destroy_graph, hipGraphDestroy, (Handle graph))                                                \
  X(destroy_instance, hipGraphExecDestroy, (Handle ready))                                         \
  X(create_event, hipEventCreateWithFlags, (Handle* event, unsigned flags))                        \
  X(record_event, hipEventRecord, (Handle event, Handle stream))                                   \
  X(wait_for_event, hipEventSynchronize, (Handle event))                                           \
  X(elapsed_time, hipEventElapsedTime, (float* milliseconds, Handle start, Handle end))            \
  X(destroy_event, hipEventDestroy, (Handle event))                                                \
  X(load_module, hipModuleLoadData, (Handle* module, const void* image))                           \
  X(get_function, hipModuleGetFunction, (Handle* function, Handle module, const char* name))       \
  X(launch, hipModuleLaunchKernel,                                                                 \
    (Handle function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x, \
     unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Handle stream,                 \
     void** parameters, void** extra))
// clang-format on

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration.
#define ISOBIT_DECLARE(member, symbol, parameters) Result(*member) parameters = nullptr;
  ISOBIT_HIP_FUNCTIONS(ISOBIT_DECLARE)
#undef ISOBIT_DECLARE
  const char* (*error_name)(Result result) = nullptr;
  const char* (*error_text)(Result result) = nullptr;
};

// Loads HIP on first use. Throws ErrorKind::Environment if it can't.
const Driver& driver();

// Throws unless the call succeeded. `action` completes "HIP can't ...".
void check(Result result, std::string_view action);

}  // namespace isobit::runtime::hip
