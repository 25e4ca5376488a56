// Cases: how settings such as "T=1,8,64" make them, what they are called, and whether they are
// sound.

#include <fmt/format.h>

#include <algorithm>
#include <variant>

#include "isobit/tuning.h"
#include "language/digest.h"
#include "support/error.h"
#include "support/text.h"
#include "templates/templates.h"
#include "tuner/cases/subject.h"

namespace isobit {
namespace {

constexpr size_t kMaxCombinations = 100000;

struct Setting {
  std::string name;
  std::vector<std::variant<int64_t, DType>> values;
};

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::vector<std::string> size_names(const Signature& signature) {
  std::vector<std::string> names = signature.dyn_sizes;
  names.insert(names.end(), signature.static_sizes.begin(), signature.static_sizes.end());
  return names;
}

std::vector<std::string> type_names(const Signature& signature) {
  std::vector<std::string> names = signature.type_parameters;
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.type == "index") names.push_back(parameter.name);
  }
  return names;
}

int64_t parse_size(std::string_view value, std::string_view setting) {
  const auto size = parse_integer(value);
  if (!size || *size < 0) {
    fail(ErrorKind::Argument, "in '{}', '{}' is not a size; write a whole number from 0 up",
         setting, value);
  }
  if (value.size() > 1 && value[0] == '0') {
    fail(ErrorKind::Argument,
         "in '{}', '{}' starts with a zero; a comma separates two sizes, so "
         "write 4096, not 4,096",
         setting, value);
  }
  return *size;
}

DType parse_type(std::string_view value, std::string_view setting) {
  if (const auto dtype = parse_dtype(value)) return *dtype;
  std::vector<std::string_view> names;
  std::ranges::transform(kDTypes, std::back_inserter(names), &DTypeInfo::name);
  fail(ErrorKind::Argument, "in '{}', '{}' is not a dtype; use one of {}", setting, value,
       fmt::join(names, ", "));
}

Setting parse_setting(const Signature& signature, std::string_view text) {
  const auto sides = split(text, '=');
  if (sides.size() != 2) fail(ErrorKind::Argument, "'{}' is not NAME=VALUE", text);
  Setting setting{std::string(sides[0])};
  const bool is_size = contains(size_names(signature), setting.name);
  if (!is_size && !contains(type_names(signature), setting.name)) {
    fail(ErrorKind::Argument, "{} has no size or type '{}'; it is {}", signature.name, setting.name,
         signature.text);
  }
  for (const std::string_view value : split(sides[1], ',')) {
    if (is_size) {
      setting.values.emplace_back(parse_size(value, text));
    } else {
      setting.values.emplace_back(parse_type(value, text));
    }
  }
  return setting;
}

std::vector<Bindings> combine(const std::vector<Bindings>& earlier, const Setting& setting) {
  if (earlier.size() * setting.values.size() > kMaxCombinations) {
    fail(ErrorKind::Argument, "the settings have more than {} combinations", kMaxCombinations);
  }
  std::vector<Bindings> all;
  for (const Bindings& bindings : earlier) {
    if (bindings.sizes.contains(setting.name) || bindings.dtypes.contains(setting.name)) {
      fail(ErrorKind::Argument, "{0} is set twice; for a sweep write {0}=A,B", setting.name);
    }
    for (const auto& value : setting.values) {
      Bindings& next = all.emplace_back(bindings);
      if (const auto* size = std::get_if<int64_t>(&value)) next.sizes[setting.name] = *size;
      if (const auto* dtype = std::get_if<DType>(&value)) next.dtypes[setting.name] = *dtype;
    }
  }
  return all;
}

// Empty for a shipped kernel, whose history goes on whatever a release does to its text.
std::string text_tag(const Kernel& kernel) {
  const std::string& name = kernel.signature().name;
  const auto shipped = templates::kernel_source(name);
  if (shipped == kernel.source()) return {};
  const std::string digest = language::digest_of(runtime::definition_of(kernel));
  if (shipped && digest == language::digest_of(runtime::definition_of(Kernel::load(name))))
    return {};
  return " @" + digest;
}

}  // namespace

std::vector<Bindings> expand_settings(const Signature& signature,
                                      std::span<const std::string> settings) {
  std::vector<Setting> parsed;
  for (const std::string& text : settings) parsed.push_back(parse_setting(signature, text));
  // Dyn sizes vary fastest, so that neighbouring cases share their weights.
  std::ranges::stable_sort(parsed, {}, [&](const Setting& setting) {
    return contains(signature.dyn_sizes, setting.name);
  });
  std::vector<Bindings> all(1);
  for (const Setting& setting : parsed) all = combine(all, setting);
  return all;
}

void validate(std::span<const Case> cases) {
  for (const Case& item : cases) tuner::subject_of(item, find_target("host"));
}

Routing parse_routing(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "uniform") return Routing::Uniform;
  if (name == "zipf") return Routing::Zipf;
  fail(ErrorKind::Argument, "'{}' is not a routing; use uniform or zipf", text);
}

std::string name_of(const Case& item) {
  std::string name(trim(item.kernel.signature().name + " " + to_string(tuner::bindings_of(item))));
  for (const auto& [tensor, placement] : item.placements) {
    if (!placement.strides.empty()) {
      name += fmt::format(" {}.strides={}", tensor, fmt::join(placement.strides, ","));
    }
    if (placement.row_padding != 0) {
      name += fmt::format(" {}.row_padding={}", tensor, placement.row_padding);
    }
    if (placement.offset != 0) name += fmt::format(" {}.offset={}", tensor, placement.offset);
  }
  if (item.routing == Routing::Zipf) name += " zipf";
  name += text_tag(item.kernel);
  std::ranges::replace(name, ' ', '/');
  return name;
}

}  // namespace isobit
