// The conversions that a GPU has instructions for.
#include "support/float16.h"
#include "tests/emulator/calls.h"

float emulate_widen_f16(unsigned short bits) { return isobit::f16_to_float(bits); }

unsigned short emulate_narrow(float value, bool bf16) {
  return bf16 ? isobit::float_to_bf16(value) : isobit::float_to_f16(value);
}
