#include "tuner/cases/subject.h"

#include <algorithm>
#include <cmath>

#include "runtime/calls/aliasing.h"
#include "support/error.h"

namespace isobit::tuner {
namespace {

// Far above any device's memory, and far below where offsets overflow.
constexpr double kMaxTensorBytes = 0x1p48;

void check_size(const TensorView& view, std::string_view name) {
  double elements = 1;
  double span = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    elements *= static_cast<double>(view.shape[axis]);
    const int64_t steps = std::max<int64_t>(view.shape[axis] - 1, 0);
    span += std::abs(static_cast<double>(view.strides[axis])) * steps;
  }
  if (std::max(elements, span) * size_of(view.dtype) > kMaxTensorBytes) {
    fail(ErrorKind::Argument, "{} would take more than the limit of 2^48 bytes", name);
  }
}

void place(TensorView& view, const Placement& placement, std::string_view name) {
  constexpr int64_t kMaxGap = int64_t{1} << 40;
  if (std::min(placement.offset, placement.row_padding) < 0 ||
      std::max(placement.offset, placement.row_padding) > kMaxGap) {
    fail(ErrorKind::Argument, "{}: an offset or a row padding must be from 0 to 2^40", name);
  }
  if (!placement.strides.empty()) {
    if (std::ssize(placement.strides) != view.rank || placement.row_padding != 0) {
      fail(ErrorKind::Argument, "{} has {} axes; give it as many strides, or else a row padding",
           name, view.rank);
    }
    std::ranges::copy(placement.strides, view.strides.begin());
  } else if (view.rank > 1) {
    auto padded = view.shape;
    padded[view.rank - 1] += placement.row_padding;
    view.strides =
        TensorView::compact(nullptr, view.dtype, std::span(padded).first(view.rank)).strides;
  }
  view.data = reinterpret_cast<void*>(placement.offset * size_of(view.dtype));
}

Subject make_subject(const Case& item, const Bindings& bindings, const Target& target,
                     std::span<const TensorView> given) {
  const language::Definition& definition = runtime::definition_of(item.kernel);
  const language::Program program = language::specialize(definition, bindings);
  const std::vector<int64_t> dyn = language::dyn_values(program, bindings);

  std::vector<TensorView> views(given.begin(), given.end());
  for (size_t i = views.size(); i < program.tensors.size(); ++i) {
    views.push_back(runtime::compact_view(program, static_cast<int>(i), dyn));
  }
  for (const auto& [name, placement] : item.placements) {
    const auto found = std::ranges::find(program.tensors, name, &language::Tensor::name);
    if (found == program.tensors.end()) {
      fail(ErrorKind::Argument, "{} has no parameter '{}' to lay out", program.name, name);
    }
    place(views[found - program.tensors.begin()], placement, program.name + ": " + name);
  }
  for (size_t i = 0; i < views.size(); ++i) {
    const std::string name = program.name + ": " + program.tensors[i].name;
    check_size(views[i], name);
    if (program.tensors[i].role != Role::Input && runtime::may_overlap_itself(views[i])) {
      fail(ErrorKind::Argument, "{} is written, so its strides must not overlap", name);
    }
  }
  return {name_of(item),
          runtime::specialize(definition, bindings, target, views),
          dyn,
          views,
          !given.empty(),
          item.routing};
}

}  // namespace

Bindings bindings_of(const Case& item) {
  Bindings all = item.bindings;
  all.sizes.insert(item.kernel.bindings().sizes.begin(), item.kernel.bindings().sizes.end());
  all.dtypes.insert(item.kernel.bindings().dtypes.begin(), item.kernel.bindings().dtypes.end());
  return all;
}

Subject subject_of(const Case& item, const Target& target) {
  return make_subject(item, bindings_of(item), target, {});
}

Subject subject_of(const Kernel& kernel, std::span<const TensorView> arguments,
                   const Target& target) {
  const Bindings bindings =
      language::bind(runtime::definition_of(kernel), arguments, kernel.bindings());
  return make_subject({kernel, bindings}, bindings, target, arguments);
}

}  // namespace isobit::tuner
