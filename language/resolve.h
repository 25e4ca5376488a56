// Checks that every name is defined and is used as what it is. It needs no types or sizes.
#pragma once

#include <memory>
#include <vector>

#include "isobit/signature.h"
#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

// A function may call those above it and the prelude's, so there is no recursion.
std::shared_ptr<const Library> resolve(const Source& source, std::vector<FunctionSyntax> functions,
                                       std::shared_ptr<const Library> prelude);

// Also finds each store's variables.
void resolve(const Source& source, const Signature& signature, KernelSyntax& kernel);

struct Callee {
  const FunctionSyntax* function = nullptr;
  const Library* library = nullptr;  // The one that holds it, where its own calls are looked up.
};

// A library's own function, else the prelude's, unless that starts with an underscore.
Callee find_function(const Library& library, std::string_view name);

}  // namespace isobit::language
