#include "templates/templates.h"

#include <map>
#include <string>

namespace isobit::embedded {
const std::map<std::string_view, std::string_view>& templates();
}

namespace isobit::templates {
namespace {

constexpr std::string_view kSuffix = ".kern";

std::vector<std::string_view> names_in(std::string_view folder) {
  std::vector<std::string_view> names;
  for (std::string_view path : paths_under(folder)) {
    path.remove_prefix(folder.size());
    path.remove_suffix(kSuffix.size());
    names.push_back(path);
  }
  return names;
}

std::optional<std::string_view> source_in(std::string_view folder, std::string_view name) {
  const auto& files = embedded::templates();
  const auto found = files.find(std::string(folder).append(name).append(kSuffix));
  if (found == files.end()) return std::nullopt;
  return found->second;
}

}  // namespace

std::string_view file(std::string_view path) { return embedded::templates().at(path); }

std::vector<std::string_view> paths_under(std::string_view folder) {
  std::vector<std::string_view> paths;
  for (const auto& entry : embedded::templates()) {
    if (entry.first.starts_with(folder)) paths.push_back(entry.first);
  }
  return paths;
}

std::vector<std::string_view> kernel_names() { return names_in("kernels/"); }

std::optional<std::string_view> kernel_source(std::string_view name) {
  return source_in("kernels/", name);
}

std::vector<std::string_view> functions_names() { return names_in("functions/"); }

std::optional<std::string_view> functions_source(std::string_view name) {
  return source_in("functions/", name);
}

}  // namespace isobit::templates
