// Checks that every name is defined and is used as what it is. It needs no types or sizes.
#pragma once

#include <vector>

#include "isobit/signature.h"
#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

// Adds a source's functions to its library. Each may call those above it, the imported ones and the
// prelude's, so there is no recursion.
void resolve(const Source& source, std::vector<FunctionSyntax> functions, Library& library);

// Checks a kernel that expand() has made, and finds each store's variables.
void resolve(const Source& source, const Signature& signature, KernelSyntax& kernel);

// The rules that expand() shares. Each error points at `place`.
void check_function_name(const Source& source, const Identifier& name, bool is_new);
void check_arity(const Source& source, const Expr& call, Span place, size_t arity);
void check_rank(const Source& source, const Expr& use, Span place, size_t rank);
void check_argument(const Source& source, const Formal& formal, const Expr& argument, Span place);

}  // namespace isobit::language
