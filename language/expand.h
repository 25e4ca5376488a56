// Makes a plain kernel of one that is composed. The result has no options, optional tensors or
// slices, and calls only scalar functions, so nothing after this step knows of composition.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "language/source.h"
#include "language/syntax.h"

namespace isobit::language {

// A kernel and the settings for it. A kernel that is no variant is its own base, and has none.
struct Variant {
  const KernelSyntax* base = nullptr;
  const Library* home = nullptr;  // Of the base.
  std::string_view summary;
  const KernelSyntax* declared = nullptr;  // It gives the name.
  std::vector<const Setting*> settings;
};

// `library` is that of `source`. `expanded` counts the parts that the source's kernels have gained.
KernelSyntax expand(const Source& source, std::shared_ptr<const Library> library,
                    const Variant& variant, int& expanded);

}  // namespace isobit::language
