// Works out a kernel's Signature: which names are types, static sizes and dyn sizes.
#pragma once

#include "isobit/signature.h"
#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

Signature declare(const Source& source, const KernelSyntax& kernel);

}  // namespace isobit::language
