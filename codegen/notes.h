// Why a kernel takes the launches and the workspace that it does. The planner and the routes write
// a note wherever they miss a fusion, and `isobit compile --emit report` shows them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "language/ir.h"

namespace isobit::codegen {

struct Note {
  language::Span span;
  std::string reason;  // A sentence for the kernel's author, with no capital and no full stop.
  // If the note says why this temporary is stored. A schedule that keeps the temporary out of the
  // workspace has missed nothing, and the note is then dropped.
  std::optional<language::TensorId> temporary;
};

using Notes = std::vector<Note>;

}  // namespace isobit::codegen
