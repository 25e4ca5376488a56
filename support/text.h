// Small operations on strings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace isobit {

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);

// The trimmed pieces between separators, empty ones included.
std::vector<std::string_view> split(std::string_view text, char separator);

// A whole decimal number and nothing else.
std::optional<int64_t> parse_integer(std::string_view text);

// "1 axis", "2 axes".
std::string count_of(size_t count, std::string_view one, std::string_view many);

}  // namespace isobit
