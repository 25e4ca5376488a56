#include "codegen/toolchains/device_headers.h"

#include <set>
#include <sstream>

#include "templates/templates.h"

namespace isobit::codegen {
namespace {

constexpr std::string_view kFolder = "device/";
constexpr std::string_view kInclude = "#include \"";

void expand(std::string_view source, FunctionRef<std::string(std::string_view)> read_header,
            std::set<std::string>& seen, std::string& text) {
  std::istringstream lines{std::string(source)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kInclude)) {
      const std::string name = line.substr(kInclude.size(), line.size() - kInclude.size() - 1);
      if (seen.insert(name).second) expand(read_header(name), read_header, seen, text);
    } else if (line != "#pragma once") {
      text.append(line).append("\n");
    }
  }
}

}  // namespace

DeviceHeaders device_headers() {
  DeviceHeaders headers;
  // NOLINTBEGIN(bugprone-suspicious-stringview-data-usage): each views a whole string literal.
  for (const std::string_view path : templates::paths_under(kFolder)) {
    headers.names.push_back(path.data() + kFolder.size());
    headers.texts.push_back(templates::file(path).data());
  }
  // NOLINTEND(bugprone-suspicious-stringview-data-usage)
  return headers;
}

std::string device_header(std::string_view name) {
  return std::string(templates::file(std::string(kFolder).append(name)));
}

std::string with_headers(std::string_view source,
                         FunctionRef<std::string(std::string_view name)> read_header) {
  std::set<std::string> seen;
  std::string text;
  expand(source, read_header, seen, text);
  return text;
}

}  // namespace isobit::codegen
