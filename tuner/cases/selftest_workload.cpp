// The cases of `isobit selftest`, from the shipped kernels and templates/selftest.txt.
#include <algorithm>

#include "isobit/selftest.h"
#include "support/text.h"
#include "templates/templates.h"

namespace isobit {
namespace {

std::vector<std::string> settings_of(const Signature& signature) {
  std::vector<std::string> settings;
  for (const std::string_view line : split(templates::file("selftest.txt"), '\n')) {
    const std::vector<std::string_view> words = split(line, ' ');
    if (words.front() == signature.name) settings.assign(words.begin() + 1, words.end());
  }
  const auto complete = [&](const std::vector<std::string>& names, const char* values) {
    for (const std::string& name : names) {
      const auto sets_it = [&](const std::string& text) { return text.starts_with(name + "="); };
      if (std::ranges::none_of(settings, sets_it)) settings.push_back(name + "=" + values);
    }
  };
  complete(signature.type_parameters, "bf16,f16");
  complete(signature.static_sizes, "256");
  complete(signature.dyn_sizes, "37");
  return settings;
}

}  // namespace

Workload selftest_workload() {
  Workload workload;
  for (const std::string& name : Kernel::shipped_names()) {
    const Kernel kernel = Kernel::load(name);
    for (Bindings& bindings :
         expand_settings(kernel.signature(), settings_of(kernel.signature()))) {
      workload.push_back({kernel, std::move(bindings)});
    }
  }
  return workload;
}

}  // namespace isobit
