#include "models/section.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/table.h"
#include "support/error.h"
#include "support/json.h"

namespace isobit::models {
namespace {

using nlohmann::json;

constexpr size_t kMaxLayers = 4096;

std::vector<std::string_view> keys_of(std::string_view field) {
  std::vector<std::string_view> keys;
  if (const Value list = Value{&family_table()}["fields"][field]["keys"]) {
    for (const json& key : *list.json) keys.emplace_back(key.get_ref<const std::string&>());
  }
  return keys;
}

void check_layer_count(size_t count, std::string_view origin) {
  if (count <= kMaxLayers) return;
  fail(ErrorKind::Argument, "{} describes more than the limit of {} layers", origin, kMaxLayers);
}

bool counts_experts(Value object) {
  return std::ranges::any_of(keys_of("experts"), [&](std::string_view key) {
    const Value count = object[key];
    return count && (count.json->is_array() ? !count.json->empty() : count.size() != 0);
  });
}

std::vector<Value> inside(Value object, const std::vector<Value>& scopes) {
  std::vector<Value> longer{object};
  longer.insert(longer.end(), scopes.begin(), scopes.end());
  return longer;
}

void collect(const std::vector<Value>& scopes, size_t own, std::vector<Section>& sections) {
  const Value object = scopes.front();
  const bool is_decoder = counts_experts(object) && !counts_experts(object["text_config"]);
  if (is_decoder) sections.emplace_back(scopes, own);
  for (auto item = object.json->begin(); item != object.json->end(); ++item) {
    const std::string& key = item.key();
    if (key == "per_layer_config" || key == "block_configs") {
      for (const json& layer : *item) {
        if (!is_decoder || !layer.is_object()) continue;
        sections.emplace_back(inside({&layer, key, object.origin}, scopes), own + 1);
        check_layer_count(sections.size(), object.origin);
      }
    } else if (item->is_object() && key != "quantization_config") {
      // Beside a decoder, another part such as a vision tower has sizes of its own.
      collect(inside(object[key], scopes), is_decoder ? 1 : own + 1, sections);
    }
  }
  check_layer_count(sections.size(), object.origin);
}

}  // namespace

Section::Section(std::vector<Value> scopes, size_t own) : scopes_(std::move(scopes)), own_(own) {
  for (const Value& scope : scopes_) {
    if (type_.empty()) type_ = scope["model_type"].word();
  }
  family_ = family_of_type(type_);
  const Value classes = key("architectures");
  if (family_ || !classes || !classes.json->is_array() || classes.json->empty()) return;
  if (const json& name = classes.json->front(); name.is_string()) {
    family_ = family_of_class(name.get_ref<const std::string&>());
    if (type_.empty()) type_ = name;
  }
}

Value Section::find(std::string_view name, size_t scopes) const {
  for (size_t i = 0; i < scopes; ++i) {
    if (const Value value = scopes_[i][name]) return value;
  }
  return {nullptr, name, origin()};
}

Value Section::key(std::string_view name) const { return find(name, scopes_.size()); }

Value Section::of_layer(Value value) const {
  if (!value || !value.json->is_array()) return value;
  const json& list = *value.json;
  value.json = list.empty() ? nullptr : &list[std::min(layer_, list.size() - 1)];
  if (value.json && value.json->is_null()) value.json = nullptr;
  return value;
}

bool Section::ignores(std::string_view key) const {
  const Value ignored = Value{family_}["ignores"];
  return ignored && std::ranges::count(*ignored.json, json(key)) > 0;
}

Value Section::given(std::string_view field) const {
  Value result{nullptr, field, origin()};
  for (const std::string_view name : keys_of(field)) {
    if (ignores(name)) continue;
    const Value value = of_layer(find(name, field == "hidden" ? scopes_.size() : own_));
    if (!value) continue;
    if (!result) result = value;
    const auto number = json_integer(*value.json);
    // Names of one activation differ, and the first key is the one that models read.
    if (field == "activation" || *result.json == *value.json) continue;
    if (number && number == json_integer(*result.json)) continue;
    fail(ErrorKind::Argument, "{} gives both {} and {} for {} and {}; keep one", origin(),
         json_excerpt(*result.json), json_excerpt(*value.json), result.key, value.key);
  }
  return result;
}

Value Section::operator[](std::string_view field) const {
  const Value entry = Value{&family_table()}["fields"][field];
  ISOBIT_ASSERT(entry);
  if (const Value value = given(field)) return value;
  const Value own = Value{family_}[field];
  const std::vector<std::string_view> keys = keys_of(field);
  return {own ? own.json : entry["default"].json, keys.empty() ? field : keys.front(), origin()};
}

int64_t Section::required_size(std::string_view field) const {
  const int64_t size = (*this)[field].size().value_or(0);
  if (size > 0) return size;
  fail(ErrorKind::Argument, "{} gives no {}", origin(), fmt::join(keys_of(field), " or "));
}

bool Section::nulls(std::string_view field) const {
  return !given(field) && std::ranges::any_of(keys_of(field), [&](std::string_view name) {
    return !ignores(name) && scopes_.front().json->contains(name) && !scopes_.front()[name];
  });
}

std::vector<Value> Section::unknown_keys() const {
  std::vector<Value> unknown;
  for (size_t i = 0; i < own_; ++i) {
    for (auto item = scopes_[i].json->begin(); item != scopes_[i].json->end(); ++item) {
      // An object that counts experts is a section, whose own keys are checked.
      const Value value = scopes_[i][item.key()];
      if (!value || ignores(value.key) || counts_experts(value)) continue;
      if (is_unknown_key(item.key())) unknown.push_back(value);
    }
  }
  return unknown;
}

std::vector<Section> Section::layers() const {
  size_t count = 1;
  for (const auto& field : family_table().at("fields").items()) {
    for (const std::string_view name : keys_of(field.key())) {
      const Value value = find(name, own_);
      if (value && value.json->is_array()) count = std::max(count, value.json->size());
    }
  }
  check_layer_count(count, origin());
  std::vector<Section> all(count, *this);
  for (size_t i = 0; i < count; ++i) all[i].layer_ = i;
  return all;
}

std::vector<Section> sections_of(Value config) {
  std::vector<Section> sections;
  collect({config}, 1, sections);
  size_t layers = 0;
  for (const Section& section : sections) {
    check_layer_count(layers += section.layers().size(), config.origin);
  }
  return sections;
}

}  // namespace isobit::models
