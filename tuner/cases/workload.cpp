// Reads and writes workload files. docs/tuning.md has their format.

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "isobit/tuning.h"
#include "support/error.h"
#include "support/files.h"
#include "support/formats.h"
#include "support/json.h"
#include "support/log.h"
#include "support/text.h"
#include "templates/templates.h"
#include "tuner/cases/subject.h"
#include "tuner/sweeps/results.h"

namespace isobit {
namespace {

using nlohmann::json;

constexpr int64_t kMaxFileBytes = 64 << 20;
constexpr size_t kMaxCases = 100000;

void require(bool holds, std::string_view what, const json& value, std::string_view wanted) {
  if (!holds) fail(ErrorKind::Argument, "{} is {}, not {}", what, json_excerpt(value), wanted);
}

// The object with its keys in lower case, and without its nulls.
json fields_of(const json& object, std::string_view what,
               std::initializer_list<std::string_view> known) {
  require(object.is_object(), what, object, "an object");
  json fields = json::object();
  for (const auto& [key, value] : object.items()) {
    const std::string name = lowercase(trim(key));
    if (name == "comment" || value.is_null()) continue;
    if (std::ranges::find(known, name) == known.end()) {
      fail(ErrorKind::Argument, "{} has the key \"{}\"; it may have {}", what, key,
           fmt::join(known, ", "));
    }
    if (fields.contains(name)) fail(ErrorKind::Argument, "{} has \"{}\" twice", what, name);
    fields[name] = value;
  }
  return fields;
}

std::string string_of(const json& value, std::string_view what) {
  require(value.is_string(), what, value, "a string");
  return value.get<std::string>();
}

int64_t integer_of(const json& value, std::string_view what) {
  const auto integer = json_integer(value);
  require(integer.has_value(), what, value, "a whole number");
  return *integer;
}

std::string setting_text(const std::string& name, const json& value) {
  std::vector<std::string> values;
  for (const json& one : value.is_array() ? value : json::array({value})) {
    values.push_back(one.is_string() ? one.get<std::string>()
                                     : std::to_string(integer_of(one, name)));
    require(values.back().find(',') == std::string::npos, name, one, "one value; use a list");
  }
  require(!values.empty(), name, value, "a value or a list of values");
  return fmt::format("{}={}", name, fmt::join(values, ","));
}

Placement placement_of(const json& value, const std::string& tensor) {
  const json fields =
      fields_of(value, "the layout of " + tensor, {"strides", "row_padding", "offset"});
  Placement placement{
      .row_padding = integer_of(fields.value("row_padding", json(0)), "row_padding"),
      .offset = integer_of(fields.value("offset", json(0)), "offset")};
  const json strides = fields.value("strides", json::array());
  require(strides.is_array(), "\"strides\"", strides, "a list");
  for (const json& stride : strides) placement.strides.push_back(integer_of(stride, "a stride"));
  return placement;
}

json object_at(const json& fields, const std::string& key) {
  json object = fields.value(key, json::object());
  require(object.is_object(), '"' + key + '"', object, "an object");
  return object;
}

// A file is one object, or else JSON Lines: {"version": 1}, then an entry on each line.
json parse_document(std::string_view text, const std::string& path) {
  const std::string_view header = first_content_line(text);
  json first = json::parse(header, nullptr, /*allow_exceptions=*/false);
  if (!is_workload_header(first)) return parse_json(text, path);
  const std::vector<std::string_view> lines = split(text, '\n');
  json& entries = first["kernels"] = json::array();
  for (size_t i = 0; i < lines.size(); ++i) {
    if (is_blank_or_comment(lines[i]) || lines[i] == header) continue;
    if (is_cut_short(lines[i])) {
      warn_once(fmt::format("{}:{}", path, i),
                fmt::format("line {} of {} is cut short, so it is left out", i + 1, path));
      continue;
    }
    entries.push_back(parse_json(lines[i], fmt::format("line {} of {}", i + 1, path)));
  }
  return first;
}

json read_document(const std::string& path) {
  try {
    return parse_document(read_text_file(path, kMaxFileBytes), path);
  } catch (const Error&) {
    refuse_another_format(path, kWorkloadFormat);
    throw;
  }
}

json entries_of(const json& document, const std::string& path) {
  if (document.is_object() && document.contains("model_type")) {
    fail(ErrorKind::Argument, "{0} is a model's config, not a workload; use --model {0}", path);
  }
  const auto check_version = [&](const json& object) {
    const json version = object.value("version", json(1));
    const int64_t number = integer_of(version, path + ": version");
    require(number >= 1, path + ": version", version, "1 or more");
    refuse_if_newer(kWorkloadFormat, number, path);
  };
  // First too, because a later version may have other keys.
  if (document.is_object()) check_version(document);
  const json fields = fields_of(document, path, {"version", "kernels"});
  check_version(fields);
  json entries = fields.value("kernels", json::array());
  require(entries.is_array(), path + ": \"kernels\"", entries, "a list");
  if (entries.empty()) fail(ErrorKind::Argument, "{} lists no kernels", path);
  return entries;
}

class Reader {
 public:
  Reader(const std::string& path, DeviceKind device)
      : folder_(path.substr(0, path.rfind('/') + 1)), device_(device) {}

  void add(const json& entry) {
    const json fields =
        fields_of(entry, "it", {"kernel", "source", "set", "host", "layout", "routing"});
    Case item{kernel_of(fields)};
    const json layouts = object_at(fields, "layout");
    for (const auto& [tensor, layout] : layouts.items()) {
      item.placements[tensor] = placement_of(layout, tensor);
    }
    item.routing =
        parse_routing(string_of(fields.value("routing", json("uniform")), "\"routing\""));

    const size_t earlier = workload_.size();
    for (Bindings& bindings : expand_settings(item.kernel.signature(), settings_of(fields))) {
      item.bindings = std::move(bindings);
      if (!seen_.insert(name_of(item)).second) continue;
      workload_.push_back(item);
    }
    if (workload_.size() > kMaxCases) fail(ErrorKind::Argument, "the limit is {} cases", kMaxCases);
    validate(std::span(workload_).subspan(earlier));
  }

  Workload take() { return std::move(workload_); }

 private:
  Kernel kernel_of(const json& fields) {
    std::string name(trim(string_of(fields.value("kernel", json("")), "\"kernel\"")));
    const std::string source = string_of(fields.value("source", json("")), "\"source\"");
    if (name.empty() && source.empty()) fail(ErrorKind::Argument, "it names no \"kernel\"");
    const bool is_path = source.empty() && name.find_first_of("./") != std::string::npos;
    if (is_path && !name.starts_with('/')) name.insert(0, folder_);
    if (const auto found = kernels_.find({name, source}); found != kernels_.end()) {
      return found->second;
    }
    const Kernel kernel = source.empty() ? Kernel::load(name) : Kernel::from_source(source, name);
    kernels_.emplace(std::pair(name, source), kernel);
    return kernel;
  }

  std::vector<std::string> settings_of(const json& fields) const {
    json values = object_at(fields, "set");
    const json on_host = object_at(fields, "host");
    if (device_ == DeviceKind::Cpu) values.update(on_host);
    std::vector<std::string> settings;
    for (const auto& [name, value] : values.items()) settings.push_back(setting_text(name, value));
    return settings;
  }

  std::string folder_;
  DeviceKind device_;
  std::map<std::pair<std::string, std::string>, Kernel> kernels_;
  std::set<std::string> seen_;
  Workload workload_;
};

json entry_of(const Case& item) {
  const std::string& name = item.kernel.signature().name;
  json entry{{"kernel", name}, {"set", tuner::encode(tuner::bindings_of(item))}};
  if (templates::kernel_source(name) != item.kernel.source())
    entry["source"] = item.kernel.source();
  for (const auto& [tensor, placement] : item.placements) {
    entry["layout"][tensor] = {{"strides", placement.strides},
                               {"row_padding", placement.row_padding},
                               {"offset", placement.offset}};
  }
  if (item.routing == Routing::Zipf) entry["routing"] = "zipf";
  return entry;
}

}  // namespace

Workload read_workload(const std::string& path, DeviceKind device) {
  const json entries = entries_of(read_document(path), path);
  Reader reader(path, device);
  for (size_t i = 0; i < entries.size(); ++i) {
    try {
      reader.add(entries[i]);
    } catch (const Error& error) {
      fail(error.kind(), "{}, entry {}: {}", path, i + 1, error.what());
    }
  }
  return reader.take();
}

std::string workload_json(const Workload& workload) {
  std::vector<std::string> lines;
  for (const Case& item : workload) lines.push_back(json_text(entry_of(item)));
  return fmt::format("{{\"version\": {}, \"kernels\": [\n  {}\n]}}\n", kWorkloadFormat.version,
                     fmt::join(lines, ",\n  "));
}

}  // namespace isobit
