// ISOBIT_CHECK_INDICES=1: an index that is out of range is an error, found before the launch.
#pragma once

#include <span>

#include "language/ir.h"
#include "runtime/devices/device.h"

namespace isobit::runtime {

// Throws if the program would use an index out of range. It reads host memory, and writes nothing.
// The reference has one, but lies outside this layer's reach, so a layer above installs it.
using IndexChecker = void (*)(const language::Program& program, std::span<const TensorView> tensors,
                              std::span<const int64_t> dyn, MatrixUnit unit);
void install_index_checker(IndexChecker checker);

bool has_loaded_indices(const language::Program& program);

// On a GPU it waits for the stream and copies the inputs to the host.
void check_indices_if_asked(const language::Program& program, std::span<const TensorView> tensors,
                            std::span<const int64_t> dyn, Device& device, Stream stream);

}  // namespace isobit::runtime
