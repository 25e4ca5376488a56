// What a call's loads see. Every read of an inout gives the value that it had before the call.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "isobit/tensor.h"
#include "language/ir.h"

namespace isobit::reference {

class OldValues {
 public:
  // It copies each inout that may be read after it has been written.
  OldValues(const language::Program& program, std::span<const TensorView> tensors);

  std::span<const TensorView> views() const { return views_; }

 private:
  std::vector<TensorView> views_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace isobit::reference
