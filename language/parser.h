// Reads the grammar of docs/language.md into a syntax tree. It knows nothing of names or types.
#pragma once

#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

FileSyntax parse_file(const Source& source);

}  // namespace isobit::language
