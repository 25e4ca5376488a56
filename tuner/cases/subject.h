// One call of a kernel, worked out down to its strides but with no memory yet.
#pragma once

#include <string>
#include <vector>

#include "isobit/tuning.h"
#include "runtime/calls/specialization.h"

namespace isobit::tuner {

struct Subject {
  std::string name;
  runtime::Specialization specialization;
  std::vector<int64_t> dyn;
  // For each parameter. Unless the inputs are the caller's, a data pointer only gives an alignment.
  std::vector<TensorView> views;
  bool has_callers_inputs = false;
  Routing routing = Routing::Uniform;
};

// The case's bindings and its kernel's own.
Bindings bindings_of(const Case& item);

// Both throw ErrorKind::Argument or ErrorKind::Compile if there can be no such call.
Subject subject_of(const Case& item, const Target& target);
Subject subject_of(const Kernel& kernel, std::span<const TensorView> arguments,
                   const Target& target);

}  // namespace isobit::tuner
