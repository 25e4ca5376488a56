// How a checkpoint stores its experts, from what its quantiser wrote.
#pragma once

#include "isobit/model.h"
#include "models/value.h"

namespace isobit::models {

// `quantization` is a config's quantization_config, or ModelOpt's "quantization".
WeightFormat weight_format_of(Value quantization, Value expert_dtype);

}  // namespace isobit::models
