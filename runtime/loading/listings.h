// The forms that a kernel takes as it is compiled, for `isobit compile` and ISOBIT_DUMP_DIR.
#pragma once

#include <vector>

#include "codegen/executable.h"
#include "isobit/kernel.h"
#include "support/target.h"

namespace isobit::runtime {

// That form of each step that has it. Throws ErrorKind::Argument if none has.
std::vector<Artifact> emit_steps(const codegen::Executable& executable, const Target& target,
                                 Emit emit);

// Writes every readable form under ISOBIT_DUMP_DIR, if that is set. A cache hit doesn't stop it.
void dump_if_asked(const codegen::Executable& executable);

}  // namespace isobit::runtime
