// Builds the function of a launch: what one thread does, given its place in the grid.
#pragma once

#include "codegen/map/launch.h"
#include "codegen/map/mlir_module.h"

namespace isobit::codegen::map {

void emit_launch(MlirModule& module, const Launch& launch, std::string_view symbol);

}  // namespace isobit::codegen::map
