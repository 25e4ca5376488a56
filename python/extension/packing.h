// The functions of isobit/pack.h.
#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

void bind_packing(nanobind::module_& module);

}  // namespace isobit::python
