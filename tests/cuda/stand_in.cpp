#include "stand_in.h"

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

// cuda.h maps this name to a version that CUDA 12.0 lacks.
#undef cuEventElapsedTime

struct CUstream_st {
  bool capturing = false;
  bool is_global = false;
};
struct CUmod_st {
  CUcontext context;
  std::string image;
  CUfunc_st function;
};
struct CUlinkState_st {
  std::string cubin;
};
struct CUevent_st {};
struct CUgraph_st {};
struct CUgraphExec_st {};

namespace {

CUctx_st gpus[] = {{"Hopper", 9, 0}, {"Orin", 8, 7},  {"Future", 13, 0},
                   {"Turing", 7, 5}, {"B200", 10, 0}, {"B300", 10, 3}};
// The driver assembles for the very GPU, and its cubin starts with that one's name.
const std::string kAssembledFor = "\177ELF for ";
constexpr int kSharedBytes = 227 << 10;
constexpr size_t kMemoryBytes = size_t{1} << 30;

pid_t started_in = 0;
std::atomic<int> live = 0;
std::atomic<int> global_captures = 0;
std::atomic<bool> capture_is_spoilt = false;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local int own_captures = 0;

CUresult valid_if(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

template <typename Body>
CUresult in_context(const Body& body) {
  if (getpid() != started_in) return CUDA_ERROR_NOT_INITIALIZED;
  return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : body();
}

// For a call that might synchronise.
template <typename Body>
CUresult outside_capture(const Body& body) {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED || global_captures + own_captures == 0) {
    return in_context(body);
  }
  capture_is_spoilt = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

template <typename T, typename Value>
CUresult give(T* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

template <typename T>
CUresult create(T** object) {
  return in_context([&] {
    ++live;
    return give(object, new T);
  });
}

template <typename T>
CUresult destroy(T* object) {
  --live;
  delete object;
  return CUDA_SUCCESS;
}

CUresult transfer(void* to, const void* from, size_t bytes) {
  return in_context([&] { return valid_if(std::memcpy(to, from, bytes) != nullptr); });
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

decltype(stand_in::on_launch) stand_in::on_launch;
int stand_in::live_objects() { return live; }

extern "C" {

CUresult cuInit(unsigned flags) {
  if (started_in == 0) started_in = getpid();
  return valid_if(flags == 0);
}
CUresult cuDriverGetVersion(int* version) { return give(version, 12040); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused"); }

CUresult cuDeviceGetCount(int* count) { return give(count, std::size(gpus)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, kMemoryBytes); }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return valid_if(std::snprintf(name, size, "%s", gpus[device].name) > 0);
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, gpus[device].major);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, gpus[device].minor);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 114);
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return give(value, 2'619'000);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return give(value, 5120);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return give(value, 50 << 20);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, kSharedBytes);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &gpus[device]);
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, contexts.empty() ? nullptr : contexts.back());
}
CUresult cuCtxPushCurrent(CUcontext context) { return valid_if(contexts.emplace_back(context)); }
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = contexts.at(contexts.size() - 1);
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  return outside_capture([&] {
    if (bytes > kMemoryBytes) return CUDA_ERROR_OUT_OF_MEMORY;
    ++live;
    *memory = reinterpret_cast<CUdeviceptr>(std::malloc(bytes));
    return valid_if(bytes > 0);
  });
}
CUresult cuMemFree(CUdeviceptr memory) {
  return outside_capture([&] {
    --live;
    std::free(pointer(memory));
    return CUDA_SUCCESS;
  });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return transfer(pointer(to), from, bytes);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  return transfer(to, pointer(from), bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return transfer(pointer(to), pointer(from), bytes);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream) {
  return transfer(pointer(to), std::vector(bytes, byte).data(), bytes);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream) {
  return outside_capture([] { return CUDA_SUCCESS; });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, stream && stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                  : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  *stream = {true, mode == CU_STREAM_CAPTURE_MODE_GLOBAL};
  global_captures += stream->is_global;
  ++own_captures;
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  global_captures -= std::exchange(*stream, {}).is_global;
  --own_captures;
  return capture_is_spoilt.exchange(false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : create(graph);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuGraphInstantiate(CUgraphExec* ready, CUgraph, unsigned long long) {
  return create(ready);
}
CUresult cuGraphUpload(CUgraphExec ready, CUstream) { return valid_if(ready); }
CUresult cuGraphLaunch(CUgraphExec ready, CUstream) {
  return in_context([&] { return valid_if(ready); });
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return destroy(ready); }
CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventRecord(CUevent event, CUstream) { return valid_if(event); }
CUresult cuEventSynchronize(CUevent event) { return valid_if(event); }
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return give(milliseconds, 0.25F);
}
CUresult cuEventDestroy(CUevent event) { return destroy(event); }

CUresult cuLinkCreate(unsigned count, CUjit_option* options, void**, CUlinkState* link) {
  const bool wants_log = count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER &&
                         options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
  return outside_capture([&] { return wants_log ? create(link) : CUDA_ERROR_INVALID_VALUE; });
}
CUresult cuLinkAddData(CUlinkState link, CUjitInputType type, void* data, size_t bytes, const char*,
                       unsigned, CUjit_option*, void**) {
  link->cubin =
      (kAssembledFor + contexts.back()->name + "\n").append(static_cast<char*>(data), bytes);
  return valid_if(type == CU_JIT_INPUT_PTX && link->cubin.ends_with('\0'));
}
CUresult cuLinkComplete(CUlinkState link, void** cubin, size_t* bytes) {
  *bytes = link->cubin.size();
  return give(cubin, link->cubin.data());
}
CUresult cuLinkDestroy(CUlinkState link) { return destroy(link); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  static std::mutex mutex;
  static std::list<CUmod_st> modules;
  const std::lock_guard lock(mutex);
  return outside_capture([&] {
    *module = &modules.emplace_back(CUmod_st{contexts.back(), static_cast<const char*>(image)});
    const std::string& text = (*module)->image;
    if (text.starts_with(kAssembledFor) &&
        !text.starts_with(kAssembledFor + contexts.back()->name + "\n")) {
      return CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
    const bool is_code = text.starts_with("\177ELF") || text.find(".target") != std::string::npos;
    return is_code ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
  });
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  module->function = {module->context, name};
  return give(function, &module->function);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  function->max_dynamic_shared_bytes = value;
  return valid_if(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                  value <= kSharedBytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return in_context([&] {
    if (function->context != contexts.back()) return CUDA_ERROR_INVALID_HANDLE;
    for (unsigned i = 0; i < config->numAttrs; ++i) {
      const CUlaunchAttribute& attribute = config->attrs[i];
      const bool is_cluster = attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      if (function->context->major < 9) return CUDA_ERROR_NOT_SUPPORTED;
      if (is_cluster && config->gridDimX % attribute.value.clusterDim.x != 0) {
        return CUDA_ERROR_INVALID_CLUSTER_SIZE;
      }
    }
    if (stand_in::on_launch) stand_in::on_launch(*config, function, parameters);
    return valid_if(!extra && config->gridDimX > 0 && config->gridDimX <= INT32_MAX &&
                    config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ ==
                        1 &&
                    config->blockDimX - 1 < 1024 &&
                    config->sharedMemBytes <= function->max_dynamic_shared_bytes);
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const unsigned row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 1);
  bool valid = reinterpret_cast<uintptr_t>(map) % 64 == 0 &&
               reinterpret_cast<uintptr_t>(base) % 16 == 0 && rank - 1 < 5 && row_bytes % 16 == 0 &&
               row_bytes <= 128 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
               fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  stand_in::TensorMap encoded{base, type, swizzle, promotion, rank};
  for (unsigned axis = 0; valid && axis < rank; ++axis) {
    valid = extents[axis] - 1 < 1ULL << 32 && box[axis] - 1 < 256 && steps[axis] == 1 &&
            (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40));
    encoded.extents[axis] = extents[axis];
    encoded.box[axis] = box[axis];
    if (axis > 0) encoded.strides[axis - 1] = strides[axis - 1];
  }
  static_assert(sizeof encoded <= sizeof *map);
  std::memcpy(static_cast<void*>(map), &encoded, sizeof encoded);
  return valid_if(valid);
}

}  // extern "C"
