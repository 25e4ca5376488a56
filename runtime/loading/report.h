// What `isobit compile --emit report` prints: a call's launches, its workspace, and each fusion
// that was missed, with its line and its reason.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "codegen/codegen.h"

namespace isobit::runtime {

// `origin` says where the schedule came from. It compiles nothing.
std::string report(const codegen::Problem& problem, const codegen::Schedule& schedule,
                   std::string_view origin, std::span<const int64_t> dyn);

}  // namespace isobit::runtime
