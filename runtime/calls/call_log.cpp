#include "runtime/calls/call_log.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "support/formats.h"
#include "support/json.h"
#include "support/log.h"
#include "templates/templates.h"

namespace isobit::runtime {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

// Room for comments above a log's header.
constexpr size_t kHeadBytes = 1 << 16;

fs::path current_folder() noexcept {
  std::error_code ignored;
  return fs::current_path(ignored);
}

// As of loading, so that a log stays in one place when the process or its children change folder.
// Never destroyed, because other threads may log while the process exits.
const fs::path* const kFirstFolder = new fs::path(current_folder());

// A line at the end of anything else, a workload in plain JSON or in UTF-16 included, would ruin
// it.
void require_log(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return;
  std::string head(kHeadBytes, '\0');
  head.resize(std::ifstream(path).read(head.data(), kHeadBytes).gcount());
  if (head.empty()) return;
  if (head.starts_with("\xef\xbb\xbf")) head.erase(0, 3);
  std::ranges::replace(head, '\r', '\n');
  auto header =
      nlohmann::json::parse(first_content_line(head), nullptr, /*allow_exceptions=*/false);
  if (!is_workload_header(header)) {
    fail(ErrorKind::Argument,
         "{} is not a log, so nothing is added to it; name a new file, or a workload in JSON Lines",
         path);
  }
  refuse_if_newer(kWorkloadFormat, json_integer(header["version"]).value_or(0), path);
}

Json entry_of(const language::Definition& kernel, const Binding& binding) {
  Json entry = Json::object();
  entry["kernel"] = kernel.signature.name;
  for (const auto& [name, dtype] : binding.bindings.dtypes) entry["set"][name] = name_of(dtype);
  for (const auto& [name, size] : binding.bindings.sizes) entry["set"][name] = size;
  for (int i = 0; i < std::ssize(binding.views); ++i) {
    const TensorView& view = binding.views[i];
    if (is_as_good(layout_of(view), codegen::compact_layout(*binding.program, i))) continue;
    Json& layout = entry["layout"][kernel.signature.parameters[i].name];
    layout["strides"] = Json::array();
    for (int axis = 0; axis < view.rank; ++axis) {
      layout["strides"].push_back(effective_stride(view, axis));
    }
    layout["offset"] = reinterpret_cast<uintptr_t>(view.data) % 16 / size_of(view.dtype);
  }
  if (templates::kernel_source(kernel.signature.name) != kernel.source->text) {
    entry["source"] = kernel.source->text;
  }
  return entry;
}

}  // namespace

void log_call(const char* variable, const language::Definition& kernel, const Binding& binding) {
  const auto name = text_variable(variable);
  if (!name) return;
  const std::string path = *kFirstFolder / *name;
  // In ASCII, a line that is cut short can't end within a character.
  const std::string line =
      entry_of(kernel, binding)
          .dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  try {
    require_log(path);
    append_to_file(path, fmt::format("{{\"version\":{}}}\n", kWorkloadFormat.version), line + "\n");
  } catch (const Error& error) {
    warn_once(path, fmt::format("{}: {}", variable, error.what()));
  }
}

}  // namespace isobit::runtime
