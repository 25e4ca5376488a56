// The errors of HIP that the stand-in gives, as X(name, code).
#pragma once

#define ISOBIT_HIP_ERRORS(X)               \
  X(hipSuccess, 0)                         \
  X(hipErrorInvalidValue, 1)               \
  X(hipErrorOutOfMemory, 2)                \
  X(hipErrorInvalidConfiguration, 9)       \
  X(hipErrorInvalidDevice, 101)            \
  X(hipErrorInvalidImage, 200)             \
  X(hipErrorNoBinaryForGpu, 209)           \
  X(hipErrorInvalidHandle, 400)            \
  X(hipErrorIllegalState, 401)             \
  X(hipErrorNotFound, 500)                 \
  X(hipErrorStreamCaptureUnsupported, 900) \
  X(hipErrorStreamCaptureInvalidated, 901)
