// Reads JSON as people and their tools write it, and writes it back.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace isobit {

// It accepts comments and trailing commas, and reads Python's NaN and Infinity as null. Throws
// ErrorKind::Argument, naming `origin`, for bad syntax, deep nesting, or a key with two values.
nlohmann::json parse_json(std::string_view text, std::string_view origin);

// The same, but each element of the top-level list `key` goes to `sink` as it is read, and the list
// comes back empty. On a long list that is several times as fast.
using JsonSink = std::function<void(const nlohmann::json&)>;
nlohmann::json parse_json(std::string_view text, std::string_view origin, std::string_view key,
                          const JsonSink& sink);

// Whether a trimmed line of JSON Lines is to be passed over: it is empty, or starts with # or //.
inline bool is_blank_or_comment(std::string_view line) {
  return line.empty() || line.starts_with('#') || line.starts_with("//");
}

// The first line that is neither. Empty if there is none.
std::string_view first_content_line(std::string_view text);

// The first line of a workload in JSON Lines.
inline bool is_workload_header(const nlohmann::json& line) {
  return line.is_object() && line.size() == 1 && line.contains("version");
}

// Whether a line starts an object and never closes it, as when its writer was stopped.
bool is_cut_short(std::string_view line);

// A whole number, whether it is written 128, 128.0 or "128".
std::optional<int64_t> json_integer(const nlohmann::json& value);

// On one line, unless `indent` is given. Bytes that aren't UTF-8 become U+FFFD.
std::string json_text(const nlohmann::json& value, int indent = -1);

// The start of a value's text, for an error message.
std::string json_excerpt(const nlohmann::json& value);

}  // namespace isobit
