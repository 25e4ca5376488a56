// Work captured as a CUDA graph, and timed by events.
#pragma once

#include "runtime/cuda_driver.h"
#include "runtime/device.h"

namespace isobit::runtime::cuda {

std::unique_ptr<Recording> record_graph(Handle context, const std::function<void(Stream)>& enqueue);

}  // namespace isobit::runtime::cuda
