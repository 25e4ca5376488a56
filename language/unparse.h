// Prints the syntax tree as kernel text, with the tokens that its parts were written with.
#pragma once

#include <string>

#include "language/definition.h"
#include "language/syntax.h"

namespace isobit::language {

std::string unparse(const Expr& expr);

// From an expanded kernel's name to just before its body, on one line.
std::string declaration_text(const KernelSyntax& kernel);

// The expanded kernel, below the functions of its source that it calls. It imports nothing.
std::string unparse(const Definition& kernel);

}  // namespace isobit::language
