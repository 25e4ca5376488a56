// A caller, or a library in its process, may have chosen another rounding mode, turned on
// flush-to-zero or unmasked an exception, and new threads inherit that. No bit may depend on it.
#pragma once

#include <fpu_control.h>
#include <xmmintrin.h>

namespace isobit {

// While one lives, its thread rounds to nearest, keeps subnormals and traps nothing.
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    _FPU_GETCW(x87_);
    set(_MM_MASK_MASK, _FPU_DEFAULT);
  }
  IeeeArithmetic(const IeeeArithmetic&) = delete;
  ~IeeeArithmetic() { set(sse_, x87_); }

 private:
  static void set(unsigned sse, fpu_control_t x87) {
    _mm_setcsr(sse);
    _FPU_SETCW(x87);
  }

  unsigned sse_ = _mm_getcsr();
  fpu_control_t x87_ = 0;  // The C library reads and prints numbers by the x87's rounding mode.
};

}  // namespace isobit
