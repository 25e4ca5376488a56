// The front end: from text to kernel definitions, and from a definition to the core IR.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "isobit/signature.h"
#include "isobit/tensor.h"
#include "language/ir.h"

namespace isobit::language {

struct KernelSyntax;

// A parsed kernel whose names all resolve. Cheap to copy, and safe to share between threads.
struct Definition {
  Signature signature;
  std::shared_ptr<const Source> source;
  std::shared_ptr<const KernelSyntax> syntax;
};

// All the kernels of a source, each expanded under its options.
std::vector<Definition> parse(Source source);

// Completes `given` from the shapes and dtypes of the first arguments.size() parameters: the inputs
// alone, or the outputs too. Throws ErrorKind::Argument if they disagree or leave something open.
Bindings bind(const Definition& kernel, std::span<const TensorView> arguments, Bindings given = {});

// Checks the kernel under these types and static sizes, and proves its accesses in bounds for all
// dyn sizes. Dyn sizes among the bindings are ignored; unknown names are errors.
Program specialize(const Definition& kernel, const Bindings& bindings);

// The dyn sizes of the bindings, in the program's order, checked against its requirements.
std::vector<int64_t> dyn_values(const Program& program, const Bindings& bindings);

}  // namespace isobit::language
