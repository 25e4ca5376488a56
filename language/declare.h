// Works out a kernel's Signature: which names are types, static sizes and dyn sizes.
#pragma once

#include "isobit/signature.h"
#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

// It also sets the kernel's `arguments`, which are the Signature's parameters.
Signature declare(const Source& source, KernelSyntax& kernel);

}  // namespace isobit::language
