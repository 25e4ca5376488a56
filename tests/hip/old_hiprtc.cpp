// A hipRTC from ROCm 5. Like a real one that is asked for an architecture it doesn't know, it
// crashes. It is never called rightly, so its functions need no parameters.
#include <cstdlib>

extern "C" {
void hiprtcCreateProgram() { std::abort(); }
void hiprtcCompileProgram() { std::abort(); }
void hiprtcDestroyProgram() { std::abort(); }
void hiprtcGetErrorString() { std::abort(); }
void hiprtcGetProgramLogSize() { std::abort(); }
void hiprtcGetProgramLog() { std::abort(); }
void hiprtcGetCodeSize() { std::abort(); }
void hiprtcGetCode() { std::abort(); }
}
