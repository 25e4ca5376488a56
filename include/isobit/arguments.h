// Checks a call without running it.
#pragma once

#include <span>

#include "isobit/kernel.h"

namespace isobit {

// Compiles as prepare() does, then throws whatever launch() would of these arguments, the outputs
// among them, and writes nothing. A caller of several launches can so refuse before the first.
void check_arguments(const Kernel& kernel, std::span<const TensorView> arguments,
                     void* stream = nullptr);

// The types and the static sizes that these arguments give the kernel. The outputs may be left out.
Bindings static_bindings(const Kernel& kernel, std::span<const TensorView> arguments);

}  // namespace isobit
