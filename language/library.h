// What a source can call: its own functions, those of the shipped files that it imports, and the
// prelude's.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

// Parses a source and all that it imports, and checks their functions.
std::shared_ptr<const Library> read_library(const Source& source);

struct Callee {
  const FunctionSyntax* function = nullptr;
  const Library* library = nullptr;  // The one that holds it, where its own calls are looked up.
};

// A library's own function, else an imported one, else the prelude's. A name that starts with an
// underscore is private to its source.
Callee find_function(const Library& library, std::string_view name);
std::vector<std::string_view> function_names(const Library& library);

// Whether a call in the kernels of `library` stays a call when they are expanded.
bool is_left_to_lowering(const Callee& callee, const Library& library);

}  // namespace isobit::language
