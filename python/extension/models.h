// The description of models, for Python.
#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

void bind_models(nanobind::module_& module);

}  // namespace isobit::python
