// From an MLIR module to a target's code, through LLVM. Any number of threads may call it at once.
#pragma once

#include <string>

#include "codegen/executable.h"
#include "codegen/map/mlir_module.h"
#include "support/target.h"

namespace isobit::codegen::map {

// The processor and the features that the code is for. On the host they are this CPU's.
std::string describe_processor(const Target& target);

std::string llvm_version();

// The optimised LLVM IR.
std::string llvm_listing(MlirModule& module, const Target& target);

// PTX, an HSACO or a host object.
Code compile(MlirModule& module, const Target& target);

}  // namespace isobit::codegen::map
