// Where a step's code comes from: memory, the bundle, the disk cache, or at last the compiler.
#pragma once

#include <string>

#include "cache/binaries.h"
#include "codegen/executable.h"
#include "runtime/devices/device.h"

namespace isobit::runtime {

const Function& load_function(Device& device, const codegen::Step& step);

// Sees to it that the bundle or the disk cache has the unit's code, and loads nothing.
void store_code(Device& device, const codegen::Unit& unit);

// Compiles with no device. PTX becomes a cubin where the machine has an assembler.
codegen::Code compile_offline(const codegen::Unit& unit, const Target& target);

// The key of a unit's code in a bundle, and the code in the form that is stored.
std::string bundle_key(const codegen::Unit& unit);
cache::Binary to_binary(codegen::Code code, const codegen::Unit& unit, const Target& target);

// ISOBIT_NO_COMPILE
bool is_compiling_forbidden();

}  // namespace isobit::runtime
