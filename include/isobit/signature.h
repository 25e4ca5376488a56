// What a kernel takes and returns, before its sizes and types are known.
#pragma once

#include <string>
#include <vector>

namespace isobit {

enum class Role {
  Input,
  InOut,
  Output,
  Temporary,  // Lives in the workspace. No signature has one.
};

struct Parameter {
  std::string name;
  Role role = Role::Input;
  std::string type;               // A dtype, a type parameter or "index", as written.
  std::vector<std::string> axes;  // The size expressions, as written.
  std::vector<bool> dynamic;      // For each axis, whether it depends on a `dyn` size.
};

struct Signature {
  std::string name;
  std::string text;                   // The declaration, on one line.
  std::string summary;                // The comment above it.
  std::vector<Parameter> parameters;  // Inputs and inouts as declared, then outputs.
  std::vector<std::string> type_parameters;
  std::vector<std::string> static_sizes;
  std::vector<std::string> dyn_sizes;  // Lists of dyn values are always in this order.
};

}  // namespace isobit
