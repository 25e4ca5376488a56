// Compiles the template route's source for the host, against the emulated intrinsics/.
#pragma once

#include <string_view>

#include "codegen/emulation.h"
#include "support/target.h"

namespace isobit::emulator {

// Runs clang++, unless an earlier run has left the library beside the test program. The current
// folder must be the repository's root.
codegen::EmulatedFunction compile_template(std::string_view source, std::string_view symbol,
                                           const Target& target);

}  // namespace isobit::emulator
