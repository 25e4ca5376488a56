// Programs from kernel text, and host memory on which to interpret them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "isobit/tensor.h"
#include "language/ir.h"
#include "reference/reference.h"

namespace isobit::testing {

// The first kernel of `text`, which may call the prelude.
language::Program program_from(const std::string& text, const Bindings& bindings = {});

// Compact memory for each of a program's tensors. Floats that are read are seeded random numbers,
// integers lie in [-1, 5), and all the rest is 0xff bytes, which are NaN.
class HostTensors {
 public:
  HostTensors(language::Program program, std::vector<int64_t> dyn, unsigned seed = 0);

  HostTensors& set(std::string_view name, const std::vector<double>& values);
  HostTensors& interpret(const reference::Options& options = {});

  TensorView& view(std::string_view name) { return views_[find(name)]; }
  // In memory order.
  std::vector<double> values(std::string_view name) const;
  std::vector<uint64_t> bits(std::string_view name) const;

 private:
  size_t find(std::string_view name) const;

  language::Program program_;
  std::vector<int64_t> dyn_;
  std::vector<std::vector<std::byte>> memory_;
  std::vector<TensorView> views_;
};

}  // namespace isobit::testing
