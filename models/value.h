// One value of a config, read as people write it. An error names the file and the key.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace isobit::models {

// It refers to a document and to the name of its file, which must outlive it.
struct Value {
  const nlohmann::json* json = nullptr;  // Null if the key is absent or null.
  std::string_view key;
  std::string_view origin;

  explicit operator bool() const { return json != nullptr; }

  // A member of this object. Absent if this is no object.
  Value operator[](std::string_view member) const;

  std::optional<int64_t> size() const;
  std::optional<float> factor() const;  // Not negative.
  bool flag() const;                    // False if it is absent.
  std::string word() const;             // In lower case. Empty if it is absent.

  [[noreturn]] void refuse(std::string_view wanted) const;
};

}  // namespace isobit::models
