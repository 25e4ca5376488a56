// From a kernel and its arguments to the compiler's problem.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/codegen.h"
#include "isobit/kernel.h"
#include "language/definition.h"

namespace isobit::runtime {

// A kernel with all but its dyn sizes fixed: types, static sizes, layouts and the target.
struct Specialization {
  Bindings bindings;          // With no dyn sizes.
  language::Program program;  // As checked, before planning: what the reference runs.
  codegen::Problem problem;
  // A hash of the program, the same whatever the kernel's name and its index tensors' widths.
  std::string fingerprint;
};

const language::Definition& definition_of(const Kernel& kernel);

// The stride that code is given. On an axis of length 1 frameworks leave any value, which would
// make one call look like many; this has the one that would follow from the next axis.
int64_t effective_stride(const TensorView& view, int axis);

// What code may assume of a view.
codegen::Layout layout_of(const TensorView& view);

// Whether code for `other` can serve a view with this layout.
bool is_as_good(codegen::Layout layout, codegen::Layout other);

// For compact, aligned tensors, unless `views` has one for each of the first parameters.
// `bindings` must be complete but for the dyn sizes: language::bind() gives them from views.
Specialization specialize(const language::Definition& kernel, const Bindings& bindings,
                          const Target& target, std::span<const TensorView> views = {});

// The same, but a view that is laid out at least as well as a compact one counts as compact, so
// that one binary serves them all. specialize() does this while a bundle is in use.
Specialization specialize_for_bundle(const language::Definition& kernel, const Bindings& bindings,
                                     const Target& target, std::span<const TensorView> views);

Bindings without_dyn_sizes(Bindings bindings, const Signature& signature);

// A compact view of one of a program's tensors, with no data.
TensorView compact_view(const language::Program& program, language::TensorId tensor,
                        std::span<const int64_t> dyn, DeviceId device = {});

}  // namespace isobit::runtime
