// Results as JSON: for `--json`, and for their way from a worker to its parent.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "isobit/tuning.h"

namespace isobit::tuner {

nlohmann::json encode(const Result& result);
Result decode_result(const nlohmann::json& encoded);

// {"F": "bf16", "T": 64}
nlohmann::json encode(const Bindings& bindings);

}  // namespace isobit::tuner
