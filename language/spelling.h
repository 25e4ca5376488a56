// Suggestions for misspelt names.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace isobit::language {

// "did you mean `x`?" if one of `known` is close to `name`, else `otherwise`.
std::string suggest(std::string_view name, const std::vector<std::string_view>& known,
                    std::string_view otherwise);

}  // namespace isobit::language
