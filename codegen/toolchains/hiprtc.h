// The part of hipRTC that isobit calls. tests/hip checks it against hiprtc.h.
#pragma once

#include <cstddef>

namespace isobit::codegen {

inline constexpr int kHiprtcOutOfMemory = 1;

// clang-format off
#define ISOBIT_HIPRTC_FUNCTIONS(X)                                                       \
  X(create, hiprtcCreateProgram,                                                         \
    (void** program, const char* source, const char* name, int headers,                  \
     const char** contents, const char** names))                                         \
  X(compile, hiprtcCompileProgram, (void* program, int count, const char** options))     \
  X(destroy, hiprtcDestroyProgram, (void** program))                                     \
  X(log_size, hiprtcGetProgramLogSize, (void* program, size_t* size))                    \
  X(log, hiprtcGetProgramLog, (void* program, char* text))                               \
  X(code_size, hiprtcGetCodeSize, (void* program, size_t* size))                         \
  X(code, hiprtcGetCode, (void* program, char* bytes))
// clang-format on

struct HiprtcFunctions {
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration.
#define ISOBIT_DECLARE(member, symbol, parameters) int(*member) parameters = nullptr;
  ISOBIT_HIPRTC_FUNCTIONS(ISOBIT_DECLARE)
#undef ISOBIT_DECLARE
  const char* (*describe)(int status) = nullptr;
};

}  // namespace isobit::codegen
