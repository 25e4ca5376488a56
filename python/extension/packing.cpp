#include "packing.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "isobit/pack.h"

namespace isobit::python {

namespace nb = nanobind;

namespace {

using OptionalView = std::optional<TensorView>;
using WeightsFields =
    std::tuple<std::string, TensorView, OptionalView, OptionalView, OptionalView, int64_t>;
using PackingFields = std::tuple<uint8_t, int64_t, int64_t, int64_t, std::string, bool>;

Weights weights_from(const WeightsFields& fields) {
  const auto& [format, values, scales, zeros, global_scale, group] = fields;
  return {format, values, scales, zeros, global_scale, group};
}

Packing packing_from(const PackingFields& fields) {
  const auto& [format, rows, columns, group, scale_dtype, has_zeros] = fields;
  return {static_cast<PackedFormat>(format), rows,     columns, group,
          parse_dtype(scale_dtype).value(),  has_zeros};
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("packing_of", [](const WeightsFields& weights) -> PackingFields {
    const auto [format, rows, columns, group, scale_dtype, has_zeros] =
        packing_of(weights_from(weights));
    return {static_cast<uint8_t>(format),      rows,     columns, group,
            std::string(name_of(scale_dtype)), has_zeros};
  });
  module.def("matrix_bytes",
             [](const PackingFields& packing) { return matrix_bytes(packing_from(packing)); });
  module.def(
      "pack_workspace_bytes",
      [](const WeightsFields& weights, const PackingFields& packing, const TensorView& storage) {
        return pack_workspace_bytes(weights_from(weights), {packing_from(packing), storage});
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "pack",
      [](const WeightsFields& weights, const PackingFields& packing, const TensorView& storage,
         uintptr_t stream, const TensorView& workspace) {
        return pack(weights_from(weights), {packing_from(packing), storage},
                    reinterpret_cast<void*>(stream),
                    {workspace.data, static_cast<size_t>(workspace.elements())});
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("packed_options", [](const PackingFields& packing, std::string_view name) {
    return packed_options(packing_from(packing), name);
  });
  module.def("packed_arguments", [](const PackingFields& packing, const TensorView& storage) {
    return packed_arguments({packing_from(packing), storage});
  });
}

}  // namespace isobit::python
