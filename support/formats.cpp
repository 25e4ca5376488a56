#include "support/formats.h"

#include <array>
#include <filesystem>
#include <fstream>

#include "support/error.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"

namespace isobit {
namespace {

using nlohmann::json;

constexpr int64_t kMaxJsonBytes = 256 << 20;

std::string first_line(const std::string& path) {
  std::array<char, 256> line{};
  std::ifstream(path).get(line.data(), line.size());
  return line.data();
}

// A table and a log have their version on their first line, and the others anywhere. The result is
// null if the file isn't JSON.
json object_with_version(const std::string& path, const std::string& line) {
  json header = json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (header.is_object()) return header;
  try {
    const std::string text = read_text_file(path, kMaxJsonBytes);
    const std::string_view first = first_content_line(text);
    return parse_json(first.starts_with('{') && !is_cut_short(first) ? first : text, path);
  } catch (const Error&) {
    return nullptr;
  }
}

int64_t integer_at(const json& object, const char* key) {
  return object.contains(key) ? json_integer(object.at(key)).value_or(0) : 0;
}

// What a file says that it is.
struct DeclaredFormat {
  StoredFormat format;
  int64_t version;
};

std::optional<DeclaredFormat> declared_format(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return std::nullopt;
  const std::string line = first_line(path);
  const std::vector<std::string_view> words = split(line, ' ');
  for (const StoredFormat format : {kBinaryFormat, kBundleFormat}) {
    if (words.front() == tag_of(format))
      return DeclaredFormat{format, parse_integer(words.back()).value_or(0)};
  }
  const json object = object_with_version(path, line);
  if (object.contains("context")) {
    return DeclaredFormat{kRunFormat, integer_at(object.at("context"), "isobit_format")};
  }
  for (const StoredFormat format : {kTableFormat, kRecordsFormat}) {
    if (object.contains("format") && object.at("format") == tag_of(format)) {
      return DeclaredFormat{format, integer_at(object, "version")};
    }
  }
  if (object.contains("kernels") || is_workload_header(object)) {
    return DeclaredFormat{kWorkloadFormat, integer_at(object, "version")};
  }
  return std::nullopt;
}

}  // namespace

std::string tag_of(StoredFormat format) { return fmt::format("isobit-{}", format.name); }

NewerFormat::NewerFormat(StoredFormat format, int64_t version, std::string_view origin)
    : Error(ErrorKind::Argument,
            fmt::format("{} is an isobit {} of version {}, from a newer isobit; upgrade to use it",
                        origin, format.name, version)) {}

void refuse_if_newer(StoredFormat format, int64_t version, std::string_view origin) {
  if (version > format.version) throw NewerFormat(format, version, origin);
}

void refuse_to_overwrite_newer(const std::string& path) {
  if (const auto declared = declared_format(path))
    refuse_if_newer(declared->format, declared->version, path);
}

std::string_view format_name_of(const std::string& path) {
  const auto declared = declared_format(path);
  return declared ? declared->format.name : "";
}

void refuse_another_format(const std::string& path, StoredFormat wanted) {
  const std::string_view found = format_name_of(path);
  if (found.empty() || found == wanted.name) return;
  fail(ErrorKind::Argument, "{} is a {}, not a {}", path, found, wanted.name);
}

}  // namespace isobit
