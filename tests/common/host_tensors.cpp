#include "tests/common/host_tensors.h"

#include <algorithm>
#include <random>

#include "language/definition.h"
#include "support/error.h"
#include "support/float16.h"

namespace isobit::testing {

language::Program program_from(const std::string& text, const Bindings& bindings) {
  return specialize(language::parse({"<source>", text}).front(), bindings);
}

HostTensors::HostTensors(language::Program program, std::vector<int64_t> dyn, unsigned seed)
    : program_(std::move(program)), dyn_(std::move(dyn)) {
  std::mt19937 random(seed);
  for (const language::Tensor& tensor : program_.tensors) {
    std::vector<int64_t> shape;
    shape.reserve(tensor.shape.size());
    for (const language::NodeId size : tensor.shape) shape.push_back(program_.evaluate(size, dyn_));
    TensorView& view = views_.emplace_back(TensorView::compact(nullptr, tensor.dtype, shape));
    view.data = memory_.emplace_back(view.elements() * size_of(view.dtype), std::byte{0xff}).data();
    if (tensor.role != Role::Input && tensor.role != Role::InOut) continue;
    std::vector<double> values(view.elements());
    for (double& value : values) {
      value = class_of(view.dtype) == DTypeClass::Float ? std::normal_distribution()(random)
                                                        : static_cast<double>(random() % 6) - 1;
    }
    set(tensor.name, values);
  }
}

size_t HostTensors::find(std::string_view name) const {
  const auto tensor = std::ranges::find(program_.tensors, name, &language::Tensor::name);
  ISOBIT_ASSERT(tensor != program_.tensors.end());
  return tensor - program_.tensors.begin();
}

HostTensors& HostTensors::set(std::string_view name, const std::vector<double>& values) {
  std::vector<std::byte>& memory = memory_[find(name)];
  const DType dtype = view(name).dtype;
  ISOBIT_ASSERT(values.size() * size_of(dtype) == memory.size());
  for (size_t i = 0; i < values.size(); ++i) {
    store_double(&memory[i * size_of(dtype)], dtype, values[i]);
  }
  return *this;
}

HostTensors& HostTensors::interpret(const reference::Options& options) {
  reference::interpret(program_, views_, dyn_, options);
  return *this;
}

std::vector<uint64_t> HostTensors::bits(std::string_view name) const {
  const std::vector<std::byte>& memory = memory_[find(name)];
  const DType dtype = views_[find(name)].dtype;
  std::vector<uint64_t> bits;
  for (size_t offset = 0; offset < memory.size(); offset += size_of(dtype)) {
    bits.push_back(load_bits(&memory[offset], dtype));
  }
  return bits;
}

std::vector<double> HostTensors::values(std::string_view name) const {
  const DType dtype = views_[find(name)].dtype;
  std::vector<double> values;
  for (const uint64_t element : bits(name)) values.push_back(bits_to_double(element, dtype));
  return values;
}

}  // namespace isobit::testing
