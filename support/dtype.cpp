#include "isobit/dtype.h"

#include "support/text.h"

namespace isobit {

std::optional<DType> parse_dtype(std::string_view text) {
  std::string name = lowercase(text);
  constexpr std::pair<std::string_view, std::string_view> kLongPrefixes[] = {
      {"torch.", ""}, {"float8_", ""}, {"bfloat", "bf"}, {"float", "f"},
      {"fp", "f"},    {"uint", "u"},   {"int", "i"}};
  for (const auto& [prefix, brief] : kLongPrefixes) {
    if (name.starts_with(prefix)) name.replace(0, prefix.size(), brief);
  }
  if (name == "e4m3fn") return DType::E4M3;
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace isobit
