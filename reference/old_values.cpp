#include "reference/old_values.h"

#include <algorithm>
#include <set>

namespace isobit::reference {
namespace {

using language::NodeId;
using language::Program;

// The tensors that are read anywhere but in their own store, at the element being written.
std::set<int64_t> tensors_read_around(const Program& program) {
  std::set<int64_t> tensors;
  for (const language::Store& store : program.stores) {
    for (const NodeId id : loads_of(program, store)) {
      const language::Node& load = program[id];
      if (load.value != store.tensor || load.operands != store.indices) tensors.insert(load.value);
    }
  }
  std::vector<NodeId> bodies;
  std::ranges::transform(program.lets, std::back_inserter(bodies), &language::Let::body);
  for (const NodeId id : reachable(program, bodies)) {
    if (program[id].op == language::Op::Load) tensors.insert(program[id].value);
  }
  return tensors;
}

// Appends the elements from `first` on, along the axes from `axis` on.
void append(const TensorView& view, int axis, const std::byte* first,
            std::vector<std::byte>& bytes) {
  const int64_t size = size_of(view.dtype);
  if (axis == view.rank) {
    bytes.insert(bytes.end(), first, first + size);
    return;
  }
  for (int64_t i = 0; i < view.shape[axis]; ++i) {
    append(view, axis + 1, first + i * view.strides[axis] * size, bytes);
  }
}

}  // namespace

OldValues::OldValues(const Program& program, std::span<const TensorView> tensors)
    : views_(tensors.begin(), tensors.end()) {
  for (const int64_t tensor : tensors_read_around(program)) {
    const TensorView& view = tensors[tensor];
    if (program.tensors[tensor].role != Role::InOut || view.elements() == 0) continue;
    std::vector<std::byte>& copy = copies_.emplace_back();
    append(view, 0, static_cast<const std::byte*>(view.data), copy);
    views_[tensor] = TensorView::compact(copy.data(), view.dtype, view.sizes());
  }
}

}  // namespace isobit::reference
