// From the fields of a config to one layer.
#pragma once

#include <string>
#include <vector>

#include "isobit/model.h"
#include "models/section.h"

namespace isobit::models {

ExpertForm form_of(const Section& fields);

// Adds to `notes` each part of the layer that stays with the framework.
ModelLayer layer_of(const Section& fields, std::vector<std::string>& notes);

}  // namespace isobit::models
