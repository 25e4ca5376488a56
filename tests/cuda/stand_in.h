// A libcuda.so.1 with six GPUs that run nothing. It enforces the documented rules on contexts,
// launches, tensor maps, graph capture and forks, and shows each launch to the test.
#pragma once

#include <cuda.h>

#include <functional>
#include <string>

struct CUctx_st {
  const char* name;
  int major;
  int minor;
};

struct CUfunc_st {
  CUcontext context;
  std::string name;
  int max_dynamic_shared_bytes = 48 << 10;
};

namespace stand_in {

// What cuTensorMapEncodeTiled() leaves in a CUtensorMap.
struct TensorMap {
  void* base;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
  cuuint32_t rank;
  cuuint64_t extents[5];
  cuuint64_t strides[4];
  cuuint32_t box[5];
};

extern std::function<void(const CUlaunchConfig& config, CUfunction function, void** parameters)>
    on_launch;
// Streams, events, graphs, linkers and allocations that haven't been destroyed.
int live_objects();

}  // namespace stand_in
