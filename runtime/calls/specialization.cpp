#include "runtime/calls/specialization.h"

#include <algorithm>
#include <cstdlib>

#include "cache/bundle.h"
#include "runtime/calls/kernel_state.h"
#include "support/hash.h"
#include "support/log.h"

namespace isobit::runtime {
namespace {

using codegen::Layout;

constexpr int64_t kOrdinaryStrideBytes = int64_t{1} << 39;

std::string fingerprint_of(const language::Definition& kernel, Bindings bindings,
                           const language::Program& program) {
  const auto hash = [](const language::Program& checked) {
    return hash_bytes(language::to_string(checked, checked.stores)).substr(0, 16);
  };
  bool is_narrow = false;
  for (const language::Tensor& tensor : program.tensors) {
    if (!tensor.is_index || tensor.dtype == DType::I64) continue;
    bindings.dtypes[tensor.name] = DType::I64;
    is_narrow = true;
  }
  return is_narrow ? hash(language::specialize(kernel, bindings)) : hash(program);
}

// An NVIDIA GPU that has no model runs as an older target, so its device gives this warning itself.
void warn_of_portable_dots(const language::Program& program, const Target& target) {
  if (target.vendor != Vendor::Amd || target.unit != MatrixUnit::Portable) return;
  for (language::NodeId id = 0; id < program.node_count(); ++id) {
    if (program[id].op != language::Op::Dot) continue;
    warn_once(target.name,
              fmt::format(
                  "the matrix unit of {} is unknown, so `dot` takes the slow portable route there",
                  target.name));
  }
}

Specialization make_specialization(const language::Definition& kernel, const Bindings& bindings,
                                   const Target& target, std::span<const TensorView> views,
                                   Layout (*assume)(Layout actual, Layout compact)) {
  Specialization result{without_dyn_sizes(bindings, kernel.signature)};
  result.program = language::specialize(kernel, result.bindings);
  warn_of_portable_dots(result.program, target);
  std::vector<Layout> layouts;
  for (int i = 0; i < std::ssize(result.program.tensors); ++i) {
    const Layout compact = codegen::compact_layout(result.program, i);
    layouts.push_back(i < std::ssize(views) ? assume(layout_of(views[i]), compact) : compact);
  }
  result.problem = codegen::make_problem(result.program, std::move(layouts), target);
  result.fingerprint = fingerprint_of(kernel, result.bindings, result.program);
  return result;
}

}  // namespace

const language::Definition& definition_of(const Kernel& kernel) {
  return kernel.state().definition();
}

int64_t effective_stride(const TensorView& view, int axis) {
  if (view.shape[axis] > 1) return view.strides[axis];
  if (axis == view.rank - 1) return 1;
  return std::abs(effective_stride(view, axis + 1)) * std::max<int64_t>(view.shape[axis + 1], 1);
}

Layout layout_of(const TensorView& view) {
  Layout layout;
  uint64_t low_bits = reinterpret_cast<uintptr_t>(view.data) | 16;
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t stride = effective_stride(view, axis);
    if (axis == view.rank - 1 && stride == 1) break;
    if (axis == view.rank - 1) layout.unit_stride = false;
    low_bits |= static_cast<uint64_t>(stride) * size_of(view.dtype);
    if (stride <= 0 || stride >= kOrdinaryStrideBytes / size_of(view.dtype)) {
      layout.ordinary = false;
    }
  }
  layout.alignment = static_cast<int>(low_bits & -low_bits);
  return layout;
}

bool is_as_good(Layout layout, Layout other) {
  return layout.unit_stride >= other.unit_stride && layout.alignment >= other.alignment &&
         layout.ordinary >= other.ordinary;
}

Specialization specialize(const language::Definition& kernel, const Bindings& bindings,
                          const Target& target, std::span<const TensorView> views) {
  if (cache::active_bundle()) return specialize_for_bundle(kernel, bindings, target, views);
  return make_specialization(kernel, bindings, target, views,
                             [](Layout actual, Layout /*compact*/) { return actual; });
}

Specialization specialize_for_bundle(const language::Definition& kernel, const Bindings& bindings,
                                     const Target& target, std::span<const TensorView> views) {
  return make_specialization(kernel, bindings, target, views, [](Layout actual, Layout compact) {
    return is_as_good(actual, compact) ? compact : actual;
  });
}

Bindings without_dyn_sizes(Bindings bindings, const Signature& signature) {
  for (const std::string& name : signature.dyn_sizes) bindings.sizes.erase(name);
  return bindings;
}

TensorView compact_view(const language::Program& program, language::TensorId tensor,
                        std::span<const int64_t> dyn, DeviceId device) {
  std::vector<int64_t> shape;
  for (const language::NodeId extent : program.tensors[tensor].shape) {
    shape.push_back(program.evaluate(extent, dyn));
  }
  return TensorView::compact(nullptr, program.tensors[tensor].dtype, shape, device);
}

}  // namespace isobit::runtime
