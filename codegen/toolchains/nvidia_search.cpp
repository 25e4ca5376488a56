#include "codegen/toolchains/nvidia_search.h"

#include <fmt/core.h>

#include <algorithm>

#include "support/environment.h"
#include "support/files.h"
#include "support/shared_library.h"
#include "support/text.h"

namespace isobit::codegen {
namespace {

constexpr const char* kUsualToolkit = "/usr/local/cuda";

void append(std::vector<std::string>& list, const std::vector<std::string>& more) {
  for (const std::string& item : more) {
    if (std::ranges::find(list, item) == list.end()) list.push_back(item);
  }
}

std::vector<std::string> values_of(std::initializer_list<const char*> variables) {
  std::vector<std::string> values;
  for (const char* name : variables) {
    if (const auto value = text_variable(name)) values.push_back(*value);
  }
  return values;
}

std::vector<std::string> named_toolkits() {
  return values_of({"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"});
}

// Those that hold a library of this process, such as PyTorch's or ours, and the active ones.
std::vector<std::string> python_package_folders() {
  std::vector<std::string> folders;
  for (const std::string& library : loaded_libraries()) {
    for (const std::string_view marker : {"/site-packages/", "/dist-packages/"}) {
      const size_t at = library.find(marker);
      if (at != std::string::npos) append(folders, {library.substr(0, at + marker.size() - 1)});
    }
  }
  for (const std::string& prefix : values_of({"VIRTUAL_ENV", "CONDA_PREFIX"})) {
    append(folders, matching_files(prefix, "lib/python3*/site-packages"));
  }
  return folders;
}

}  // namespace

std::vector<std::string> library_candidates(std::string_view name, std::string_view wheel) {
  const std::string stem = fmt::format("lib{}.so", name);
  const std::string file = stem + ".1[2-9]";
  std::vector<std::string> candidates;
  for (const std::string& library : loaded_libraries()) {
    if (library.find("/" + stem) != std::string::npos) candidates.push_back(library);
  }
  for (const std::string& folder : python_package_folders()) {
    append(candidates, matching_files(folder, "nvidia/cu1[3-9]/lib/" + file));
    append(candidates, matching_files(folder, fmt::format("nvidia/{}/lib/{}", wheel, file)));
  }
  for (const std::string& toolkit : named_toolkits()) {
    append(candidates, matching_files(toolkit, "lib*/" + file));
  }
  append(candidates, {stem + ".13", stem + ".12"});
  append(candidates, matching_files(kUsualToolkit, "lib*/" + file));
  return candidates;
}

std::vector<std::string> program_candidates(std::string_view name) {
  std::vector<std::string> folders;
  for (const std::string& toolkit : named_toolkits()) folders.push_back(toolkit + "/bin");
  const std::string path = text_variable("PATH").value_or("");
  for (const std::string_view folder : split(path, ':')) {
    if (folder.starts_with('/')) folders.emplace_back(folder);
  }
  folders.push_back(fmt::format("{}/bin", kUsualToolkit));
  std::vector<std::string> candidates;
  for (const std::string& folder : folders) append(candidates, matching_files(folder, name));
  return candidates;
}

}  // namespace isobit::codegen
