// The part of the CUDA driver's API that isobit uses, declared here so that building needs no
// toolkit. tests/cuda checks every declaration against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "runtime/devices/gpu_device.h"

namespace isobit::runtime::cuda {

using Result = int;
// A context, module, function, stream, event, graph or linker state. A device address is passed
// the same way.
using Handle = void*;

inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotInitialized = 3;

inline constexpr int kProcessorCount = 16;
inline constexpr int kMemoryKilohertz = 36;
inline constexpr int kMemoryBusBits = 37;
inline constexpr int kL2Bytes = 38;
inline constexpr int kMajorVersion = 75;
inline constexpr int kMinorVersion = 76;
inline constexpr int kSharedBytesOptIn = 97;

inline constexpr int kMaxDynamicSharedBytes = 8;
inline constexpr int kErrorLogBuffer = 5;
inline constexpr int kErrorLogBytes = 6;
inline constexpr int kPtxInput = 1;
using runtime::kNonBlockingStream;
using runtime::kRelaxedCapture;
using runtime::kThreadLocalCapture;

inline constexpr int kClusterDimension = 4;
inline constexpr int kProgrammaticSerialization = 6;

// The unsigned types of 1, 2, 4 and 8 bytes.
inline constexpr int kTensorMapTypes[] = {0, 1, 2, 4};
inline constexpr int kSwizzle128 = 3;
inline constexpr int kPromoteL2By256 = 3;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// X(member, symbol, parameters). All of them are in CUDA 12.0.
// clang-format off
#define ISOBIT_CUDA_FUNCTIONS(X)                                                                   \
  X(init, cuInit, (unsigned flags))                                                                \
  X(version, cuDriverGetVersion, (int* version))                                                   \
  X(error_name, cuGetErrorName, (Result result, const char** name))                                \
  X(error_text, cuGetErrorString, (Result result, const char** text))                              \
  X(device_count, cuDeviceGetCount, (int* count))                                                  \
  X(get_device, cuDeviceGet, (int* device, int index))                                             \
  X(device_name, cuDeviceGetName, (char* name, int size, int device))                              \
  X(device_attribute, cuDeviceGetAttribute, (int* value, int attribute, int device))               \
  X(device_memory, cuDeviceTotalMem_v2, (size_t* bytes, int device))                               \
  X(retain_context, cuDevicePrimaryCtxRetain, (Handle* context, int device))                       \
  X(current_context, cuCtxGetCurrent, (Handle* context))                                           \
  X(push_context, cuCtxPushCurrent_v2, (Handle context))                                           \
  X(pop_context, cuCtxPopCurrent_v2, (Handle* context))                                            \
  X(allocate, cuMemAlloc_v2, (Handle* memory, size_t bytes))                                       \
  X(release, cuMemFree_v2, (Handle memory))                                                        \
  X(upload, cuMemcpyHtoDAsync_v2, (Handle to, const void* from, size_t bytes, Handle stream))      \
  X(download, cuMemcpyDtoHAsync_v2, (void* to, const void* from, size_t bytes, Handle stream))     \
  X(copy, cuMemcpyDtoDAsync_v2, (Handle to, const void* from, size_t bytes, Handle stream))        \
  X(fill, cuMemsetD8Async, (Handle to, uint8_t byte, size_t bytes, Handle stream))                 \
  X(create_stream, cuStreamCreate, (Handle* stream, unsigned flags))                               \
  X(destroy_stream, cuStreamDestroy_v2, (Handle stream))                                           \
  X(synchronize, cuStreamSynchronize, (Handle stream))                                             \
  X(capture_status, cuStreamIsCapturing, (Handle stream, int* status))                             \
  X(begin_capture, cuStreamBeginCapture_v2, (Handle stream, int mode))                             \
  X(end_capture, cuStreamEndCapture, (Handle stream, Handle* graph))                               \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int* mode))                         \
  X(instantiate, cuGraphInstantiateWithFlags, (Handle* ready, Handle graph, uint64_t flags))       \
  X(upload_graph, cuGraphUpload, (Handle ready, Handle stream))                                    \
  X(launch_graph, cuGraphLaunch, (Handle ready, Handle stream))                                    \
  X(destroy_graph, cuGraphDestroy, (Handle graph))                                                 \
  X(destroy_instance, cuGraphExecDestroy, (Handle ready))                                          \
  X(create_event, cuEventCreate, (Handle* event, unsigned flags))                                  \
  X(record_event, cuEventRecord, (Handle event, Handle stream))                                    \
  X(wait_for_event, cuEventSynchronize, (Handle event))                                            \
  X(elapsed_time, cuEventElapsedTime, (float* milliseconds, Handle start, Handle end))             \
  X(destroy_event, cuEventDestroy_v2, (Handle event))                                              \
  X(create_link, cuLinkCreate_v2, (unsigned count, int* options, void** values, Handle* link))     \
  X(add_to_link, cuLinkAddData_v2, (Handle link, int type, const void* data, size_t bytes,         \
                                    const char* name, unsigned count, int* options, void** values))\
  X(complete_link, cuLinkComplete, (Handle link, void** cubin, size_t* bytes))                     \
  X(destroy_link, cuLinkDestroy, (Handle link))                                                    \
  X(load_module, cuModuleLoadData, (Handle* module, const void* image))                            \
  X(get_function, cuModuleGetFunction, (Handle* function, Handle module, const char* name))        \
  X(set_function_attribute, cuFuncSetAttribute, (Handle function, int attribute, int value))       \
  X(launch, cuLaunchKernelEx, (const LaunchConfig* config, Handle function, void** parameters,     \
                               void** extra))                                                      \
  X(encode_tensor_map, cuTensorMapEncodeTiled,                                                     \
    (TensorMap* map, int type, uint32_t rank, const void* base, const uint64_t* extents,           \
     const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,          \
     int swizzle, int promotion, int fill))
// clang-format on

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration.
#define ISOBIT_DECLARE(member, symbol, parameters) Result(*member) parameters = nullptr;
  ISOBIT_CUDA_FUNCTIONS(ISOBIT_DECLARE)
#undef ISOBIT_DECLARE
};

// Loads and starts the driver on first use. Throws ErrorKind::Environment if it can't.
const Driver& driver();

[[noreturn]] void fail_with(Result result, std::string_view action);

// `action` completes "CUDA can't ...".
inline void check(Result result, std::string_view action) {
  if (result != 0) fail_with(result, action);
}

// Makes a context current for a scope, whichever one the thread had, if any.
class ContextScope {
 public:
  explicit ContextScope(Handle context) noexcept;
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

}  // namespace isobit::runtime::cuda
