#include "models.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "isobit/model.h"

namespace isobit::python {

namespace nb = nanobind;

void bind_models(nb::module_& module) {
  nb::class_<ExpertForm>(module, "ExpertForm")
      .def_ro("activation", &ExpertForm::activation)
      .def_ro("gated", &ExpertForm::gated)
      .def_ro("interleaved", &ExpertForm::interleaved)
      .def_ro("limit", &ExpertForm::limit)
      .def_ro("limit_after_activation", &ExpertForm::limit_after_activation)
      .def_ro("alpha", &ExpertForm::alpha)
      .def_ro("gate_softcap", &ExpertForm::gate_softcap)
      .def_ro("up_softcap", &ExpertForm::up_softcap)
      .def_ro("has_biases", &ExpertForm::has_biases)
      .def_ro("weight_on_input", &ExpertForm::weight_on_input)
      .def_ro("normed", &ExpertForm::normed)
      .def_prop_ro("options", &options_of);

  nb::class_<ModelRouter>(module, "ModelRouter")
      .def_ro("choices", &ModelRouter::choices)
      .def_ro("scoring", &ModelRouter::scoring)
      .def_ro("renormalize", &ModelRouter::renormalize)
      .def_ro("has_bias", &ModelRouter::has_bias)
      .def_ro("groups", &ModelRouter::groups)
      .def_ro("top_groups", &ModelRouter::top_groups)
      .def_ro("scale", &ModelRouter::scale)
      .def_ro("more", &ModelRouter::more);

  nb::class_<SharedExpert>(module, "SharedExpert")
      .def_ro("width", &SharedExpert::width)
      .def_ro("form", &SharedExpert::form)
      .def_ro("is_scaled", &SharedExpert::is_scaled);

  nb::class_<ModelLayer>(module, "ModelLayer")
      .def_ro("experts", &ModelLayer::experts)
      .def_ro("top_k", &ModelLayer::top_k)
      .def_ro("hidden", &ModelLayer::hidden)
      .def_ro("channels", &ModelLayer::channels)
      .def_ro("width", &ModelLayer::width)
      .def_ro("form", &ModelLayer::form)
      .def_ro("router", &ModelLayer::router)
      .def_ro("shared", &ModelLayer::shared);

  nb::class_<WeightFormat>(module, "WeightFormat")
      .def_ro("name", &WeightFormat::name)
      .def_ro("packed_from", &WeightFormat::packed_from)
      .def_ro("group", &WeightFormat::group)
      .def_ro("has_zeros", &WeightFormat::has_zeros);

  module.def("weight_format", &parse_weight_format);
  module.def("model_layers", [](std::string_view config) { return parse_model(config).layers; });
  module.def("expert_forms", &parse_expert_forms);
  module.def("model_table", &model_table);
}

}  // namespace isobit::python
