// A short name for a kernel's text.
#pragma once

#include <string>

#include "language/definition.h"

namespace isobit::language {

// Eight hex digits, from the tokens of the expanded kernel and of the source's functions that it
// calls. Comments, spacing, the rest of the source, the prelude and the IR have no part in it.
// Users' benchmark histories go by it, so it can't change.
std::string digest_of(const Definition& kernel);

}  // namespace isobit::language
