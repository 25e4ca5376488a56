// Follows a benchmark through an edit of its kernel, which changes the hash that ends its name.
#pragma once

#include <map>
#include <string_view>

#include "dashboard/run.h"

namespace isobit::dashboard {

// From new names to old ones. A pair differs only in its hashes, and is the only one of its kind
// that one run has and the other lacks.
std::map<std::string_view, std::string_view> edits_between(const Run& before, const Run& after);

}  // namespace isobit::dashboard
