// What a model's plan needs for experts that are packed.
#pragma once

#include "isobit/model.h"
#include "isobit/tuning.h"

namespace isobit::tuner {

struct PackedExperts {
  Options options;   // For `fused_experts`.
  Workload packing;  // The launches of pack(), on the tensors that engines give it.
};

// `layer` has the bindings of `fused_experts`.
PackedExperts packed_experts(const WeightFormat& format, const Bindings& layer, bool is_gated);

}  // namespace isobit::tuner
