// Environment variables. One that is empty counts as unset.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace isobit {

std::optional<std::string> text_variable(const char* name);

// Throws ErrorKind::Argument if it holds anything but a whole number.
std::optional<int64_t> integer_variable(const char* name);

// 1, true, yes or on; 0, false, no or off; in any letter case. Throws for anything else.
bool flag_variable(const char* name, bool otherwise = false);

}  // namespace isobit
