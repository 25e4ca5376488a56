// The named intrinsics of the GPU that is compiled for. A part that includes only this header may
// use only those that every vendor has.
#pragma once

#include "types.cuh"

#ifdef __HIP__
#include "intrinsics/hip.cuh"
#else
#include "intrinsics/cuda.cuh"
#endif
