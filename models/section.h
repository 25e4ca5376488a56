// The parts of a config that describe experts, read through the table of families.
#pragma once

#include <string>
#include <vector>

#include "models/value.h"

namespace isobit::models {

// One decoder of a model, or some of its layers.
class Section {
 public:
  // The objects to look in, the innermost first. The first `own` are the decoder's, and the others
  // only give what all parts of a model share: its type, hidden size, dtype and quantisation.
  Section(std::vector<Value> scopes, size_t own);

  const std::string& type() const { return type_; }
  bool has_family() const { return family_ != nullptr; }
  std::string_view origin() const { return scopes_.front().origin; }

  // A field of the table of families: the config's value, else the family's, else the default.
  Value operator[](std::string_view field) const;
  // The config's alone.
  Value given(std::string_view field) const;
  int64_t required_size(std::string_view field) const;
  // Whether the config sets a field to null, which a model's code takes for false.
  bool nulls(std::string_view field) const;

  // A key that is no field's.
  Value key(std::string_view name) const;
  std::vector<Value> unknown_keys() const;

  // This section once for each place in its lists of a value for each layer.
  std::vector<Section> layers() const;

 private:
  Value find(std::string_view name, size_t scopes) const;
  Value of_layer(Value value) const;
  bool ignores(std::string_view key) const;

  std::vector<Value> scopes_;
  size_t own_;
  std::string type_;
  const nlohmann::json* family_ = nullptr;
  size_t layer_ = 0;
};

// Those that count experts, at any depth.
std::vector<Section> sections_of(Value config);

}  // namespace isobit::models
