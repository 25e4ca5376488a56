#include "codegen/toolchains/nvidia_search.h"

#include <fmt/core.h>

#include <algorithm>

#include "support/environment.h"
#include "support/files.h"
#include "support/shared_library.h"
#include "support/text.h"

namespace isobit::codegen {
namespace {

constexpr int kOldestCuda = 12;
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

std::vector<std::string> loaded_copies(std::string_view name) {
  std::vector<std::string> paths = loaded_libraries();
  const std::string file = fmt::format("/lib{}.so", name);
  std::erase_if(paths, [&](const std::string& path) { return path.find(file) == path.npos; });
  return paths;
}

// What to give dlopen.
std::vector<std::string> installed_copies(std::string_view name, std::string_view wheel) {
  const std::string stem = fmt::format("lib{}.so", name);
  const std::string file = stem + ".1[2-9]";
  std::vector<std::string> candidates;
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

struct Copy {
  SharedLibrary library;
  CudaVersion version;
};

std::optional<Copy> open_copy(const std::string& path, std::string_view name) {
  const auto library = SharedLibrary::open({path});
  int (*get_version)(int* major, int* minor) = nullptr;
  if (library) library->find(get_version, fmt::format("{}Version", name).c_str());
  CudaVersion version;
  if (get_version) get_version(&version.major, &version.minor);
  if (version.major < kOldestCuda) return std::nullopt;
  return Copy{*library, version};
}

}  // namespace

std::optional<CudaVersion> installed_driver_version() {
  const auto driver = SharedLibrary::open({"libcuda.so.1"});
  int (*get_version)(int* version) = nullptr;
  if (driver) driver->find(get_version, "cuDriverGetVersion");
  int version = 0;
  if (!get_version || get_version(&version) != 0 || version == 0) return std::nullopt;
  return CudaVersion{version / 1000, version % 1000 / 10};
}

std::optional<SharedLibrary> find_cuda_library(std::string_view name, std::string_view wheel) {
  const std::optional<CudaVersion> driver = installed_driver_version();
  std::vector<std::string> paths = loaded_copies(name);
  const size_t loaded = paths.size();
  append(paths, installed_copies(name, wheel));
  std::optional<SharedLibrary> first;
  std::optional<Copy> newest;
  for (size_t i = 0; i < paths.size(); ++i) {
    const std::optional<Copy> copy = open_copy(paths[i], name);
    if (!copy) continue;
    if (!driver) return copy->library;
    if (!first) first = copy->library;
    if (!runs_code_of(*driver, copy->version)) continue;
    if (i < loaded) return copy->library;
    if (!newest || copy->version > newest->version) newest = copy;
  }
  return newest ? newest->library : first;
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
