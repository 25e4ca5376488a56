#include "models/table.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "isobit/model.h"
#include "support/error.h"
#include "support/json.h"
#include "support/text.h"

namespace isobit::embedded {
const std::map<std::string_view, std::string_view>& models();
}  // namespace isobit::embedded

namespace isobit::models {
namespace {

using nlohmann::json;

json table_named(std::string_view name) {
  const auto found = embedded::models().find(std::string(name) + ".jsonc");
  if (found == embedded::models().end()) {
    fail(ErrorKind::Argument, "a table of models is families or tensors, not '{}'", name);
  }
  return parse_json(found->second, found->first);
}

template <typename Predicate>
const json* family_where(Predicate is_its_type) {
  for (const json& family : family_table().at("families")) {
    for (const json& type : family.at("types")) {
      if (is_its_type(type.get<std::string>())) return &family;
    }
  }
  return nullptr;
}

bool matches_any(const std::string& key, const json& patterns) {
  return std::ranges::any_of(patterns, [&](const json& pattern) {
    return fnmatch(pattern.get_ref<const std::string&>().c_str(), key.c_str(), 0) == 0;
  });
}

}  // namespace

const json& family_table() {
  static const json& table = *new json(table_named("families"));
  return table;
}

const json* family_of_type(std::string_view type) {
  return family_where([&](const std::string& own) { return type == own || type == own + "_text"; });
}

const json* family_of_class(std::string_view name) {
  const std::string stem = lowercase(name.substr(0, name.rfind("For")));
  return family_where([&](std::string own) {
    std::erase(own, '_');
    return stem == own;
  });
}

bool is_unknown_key(const std::string& key) {
  const json& table = family_table();
  const std::string name = lowercase(key);
  if (!matches_any(name, table.at("watched")) || matches_any(name, table.at("inert"))) return false;
  if (matches_any(name, table.at("elsewhere")) &&
      !matches_any(name, table.at("names_of_the_layer"))) {
    return false;
  }
  return std::ranges::none_of(table.at("fields"), [&](const json& field) {
    return field.contains("keys") && matches_any(key, field.at("keys"));
  });
}

bool is_on_by_default(std::string_view key) {
  return matches_any(lowercase(key), family_table().at("on_by_default"));
}

}  // namespace isobit::models

std::string isobit::model_table(std::string_view name) {
  return json_text(models::table_named(name));
}
