// The built-in tables of families and of tensors' names.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace isobit::models {

// models/families.jsonc.
const nlohmann::json& family_table();

// The entry of a `model_type`, or of a class such as "MixtralForCausalLM". Null if there is none.
const nlohmann::json* family_of_type(std::string_view type);
const nlohmann::json* family_of_class(std::string_view name);

// Whether a key could change a layer, and is neither a field's nor inert.
bool is_unknown_key(const std::string& key);
// Whether such a key could change the layer even when it is false.
bool is_on_by_default(std::string_view key);

}  // namespace isobit::models
