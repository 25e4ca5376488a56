// isobit._core: the public C++ API and the dispatcher, as _core.pyi declares them.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "dispatcher.h"
#include "isobit/arguments.h"
#include "isobit/moe.h"
#include "isobit/route.h"
#include "isobit/system.h"
#include "isobit/tuning.h"
#include "models.h"
#include "packing.h"
#include "support/ieee_arithmetic.h"

namespace isobit::python {
namespace {

using namespace nb::literals;
using Sizes = std::vector<int64_t>;

void translate_error(const std::exception_ptr& thrown, void* compile_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.kind() == ErrorKind::Compile) type = static_cast<PyObject*>(compile_error);
    if (error.kind() == ErrorKind::Argument) type = PyExc_ValueError;
    if (error.kind() == ErrorKind::OutOfMemory) type = PyExc_MemoryError;
    // A message may quote a file that isn't UTF-8, which this call tolerates.
    PyErr_Format(type, "%s", error.what());
  }
}

// A comment in a kernel's file need not be UTF-8.
nb::str to_str(const std::string& text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  if (!decoded) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

DType dtype_named(const std::string& name) {
  if (const auto dtype = parse_dtype(name)) return *dtype;
  throw Error(ErrorKind::Argument, "'" + name + "' is not a dtype that isobit has");
}

TensorView make_view(const std::string& dtype, const std::string& device, const Sizes& shape,
                     const Sizes& strides, uintptr_t address) {
  if (shape.size() > kMaxRank || strides.size() != shape.size()) {
    throw Error(ErrorKind::Argument, "a tensor has " + std::to_string(shape.size()) +
                                         " axes that can't be merged; the most is " +
                                         std::to_string(kMaxRank));
  }
  TensorView view{.data = reinterpret_cast<void*>(address),
                  .dtype = dtype_named(dtype),
                  .device = parse_device(device),
                  .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  std::ranges::copy(strides, view.strides.begin());
  return view;
}

nb::tuple layout_of(const Borrowed& borrowed) {
  const DLTensor& tensor = borrowed.tensor;
  std::optional<Sizes> strides;
  if (tensor.strides) strides.emplace(tensor.strides, tensor.strides + tensor.ndim);
  return nb::make_tuple(nb::make_tuple(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes),
                        to_string(borrowed.device()),
                        Sizes(tensor.shape, tensor.shape + tensor.ndim), strides,
                        borrowed.read_only);
}

Kernel with_bindings(const Kernel& kernel, const nb::dict& values) {
  Bindings bindings;
  for (const auto& [key, value] : values) {
    const auto name = nb::cast<std::string>(key);
    if (nb::isinstance<nb::str>(value)) {
      bindings.dtypes[name] = dtype_named(nb::cast<std::string>(value));
    } else if (!nb::try_cast(value, bindings.sizes[name])) {
      throw Error(ErrorKind::Argument, name + " must be a size that fits 64 bits");
    }
  }
  return kernel.with_bindings(bindings);
}

nb::dict static_bindings_of(const Kernel& kernel, const std::vector<TensorView>& arguments) {
  const Bindings bindings = static_bindings(kernel, arguments);
  nb::dict values;
  for (const auto& [name, size] : bindings.sizes) values[name.c_str()] = size;
  for (const auto& [name, dtype] : bindings.dtypes) values[name.c_str()] = name_of(dtype);
  return values;
}

void bind_kernel(nb::module_& module) {
  nb::class_<TensorView>(module, "View")
      .def(nb::new_(&make_view), "dtype"_a, "device"_a, "shape"_a, "strides"_a, "address"_a = 0)
      .def_prop_ro("address",
                   [](const TensorView& view) { return reinterpret_cast<uintptr_t>(view.data); })
      .def_prop_ro("strides",
                   [](const TensorView& view) {
                     return Sizes(view.strides.begin(), view.strides.begin() + view.rank);
                   })
      .def_prop_ro("dtype", [](const TensorView& view) { return name_of(view.dtype); })
      .def_prop_ro("shape", [](const TensorView& view) {
        return Sizes(view.sizes().begin(), view.sizes().end());
      });

  nb::class_<Parameter>(module, "Parameter")
      .def_ro("name", &Parameter::name)
      .def_prop_ro("is_output", [](const Parameter& self) { return self.role == Role::Output; })
      .def_prop_ro("is_written", [](const Parameter& self) { return self.role != Role::Input; });

  nb::class_<Kernel>(module, "Kernel")
      .def_static("from_source",
                  [](std::string_view text, std::string_view name) {
                    return Kernel::from_source(text, name);
                  })
      .def_static("load", &Kernel::load)
      .def_static("load",
                  [](const nb::bytes& path) { return Kernel::load({path.c_str(), path.size()}); })
      .def_static("shipped_names", &Kernel::shipped_names)
      .def_prop_ro("source", [](const Kernel& self) { return to_str(self.source()); })
      .def_prop_ro("name", [](const Kernel& self) { return self.signature().name; })
      .def_prop_ro("declaration", [](const Kernel& self) { return to_str(self.signature().text); })
      .def_prop_ro("parameters", [](const Kernel& self) { return self.signature().parameters; })
      .def("with_bindings", &with_bindings)
      .def("static_bindings", &static_bindings_of)
      .def("outputs", [](const Kernel& self, const std::vector<TensorView>& inputs) {
        return self.outputs(inputs);
      });
}

nb::object reference(Dispatcher& dispatcher, const DispatchPlan& plan, const nb::tuple& tensors,
                     std::string_view target) {
  const Dispatcher::Bound bound = dispatcher.bind(plan, tensors);
  {
    const nb::gil_scoped_release unlocked;
    run_reference(plan.kernel.value(), bound.views, target);
  }
  return bound.allocated;
}

nb::dict tune_plan(Dispatcher& dispatcher, const DispatchPlan& plan, const nb::tuple& tensors) {
  const Dispatcher::Bound bound = dispatcher.bind(plan, tensors);
  const Result result = [&] {
    const nb::gil_scoped_release unlocked;
    return tune(plan.kernel.value(), bound.views);
  }();
  if (result.status == Result::Failed) throw Error(result.error_kind, result.error);
  nb::dict faults;
  for (const Trial& trial : result.trials) {
    if (!trial.fault.empty()) faults[trial.schedule.c_str()] = trial.fault;
  }
  nb::dict fields;
  fields["schedule"] = result.schedule;
  fields["microseconds"] = result.microseconds;
  fields["default_microseconds"] = result.default_microseconds;
  fields["floor_microseconds"] = result.floor_microseconds;
  fields["bits_compared"] = result.bits_compared;
  fields["cached"] = result.status == Result::Cached;
  fields["faults"] = faults;
  return fields;
}

void bind_dispatcher(nb::module_& module) {
  nb::class_<DispatchPlan>(module, "DispatchPlan")
      .def(nb::init<std::optional<Kernel>, std::vector<TensorView>, std::vector<int>, nb::callable,
                    nb::callable, nb::callable, nb::callable, int, size_t>(),
           "kernel"_a.none(), "views"_a, "sources"_a, "allocate"_a, "workspace"_a, "stream"_a,
           "explain"_a, "workspace_source"_a, "workspace_bytes"_a)
      .def(
          "prepare",
          [](const DispatchPlan& plan) {
            return plan.kernel ? plan.kernel->prepare(plan.views).workspace_bytes : 0;
          },
          nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<nb::callable>())
      .def("call", &Dispatcher::call, "planner"_a, "options"_a.none(), "tensors"_a)
      .def("check", &Dispatcher::check, "planner"_a, "options"_a.none(), "tensors"_a)
      .def_static("interpret", &Dispatcher::interpret, "target"_a.none())
      .def("forget_plans", &Dispatcher::forget_plans)
      .def("layout",
           [](Dispatcher& self, nb::handle tensor) {
             return layout_of(self.borrower().borrow(tensor, Origin::Caller));
           })
      .def("address",
           [](Dispatcher& self, nb::handle tensor) {
             return reinterpret_cast<uintptr_t>(
                 self.borrower().borrow(tensor, Origin::Caller).data());
           })
      .def("reference", &reference)
      .def("tune", &tune_plan);
}

void bind_sources(nb::module_& module) {
  using Name = std::optional<std::string>;
  static constexpr auto kDTypeOf = [](const Name& name) {
    return name ? std::optional(dtype_named(*name)) : std::nullopt;
  };
  nb::enum_<MoeScales>(module, "MoeScales")
      .value("BLOCK", MoeScales::Block)
      .value("CHANNEL", MoeScales::Channel)
      .value("TENSOR", MoeScales::Tensor);
  module.def(
      "moe_source",
      [](const std::string& activation, bool weight_on_input, const std::string& weights,
         const Name& codes, MoeScales scales, const std::string& scale_dtype, bool expert_map,
         const Name& w1_bias, const Name& w2_bias, const Options& more) {
        return moe_source({activation, weight_on_input, dtype_named(weights), kDTypeOf(codes),
                           scales, dtype_named(scale_dtype), expert_map, kDTypeOf(w1_bias),
                           kDTypeOf(w2_bias), more});
      },
      "activation"_a, "weight_on_input"_a, "weights"_a, "codes"_a.none(), "scales"_a,
      "scale_dtype"_a, "expert_map"_a, "w1_bias"_a.none(), "w2_bias"_a.none(), "more"_a);
  module.def("route_kernel", [](int64_t top_k, const std::string& scoring, bool renormalize,
                                bool has_bias, int64_t groups, int64_t top_groups, double scale,
                                const Options& more) {
    return route_kernel({top_k, scoring, renormalize, has_bias, groups, top_groups, scale, more});
  });
  module.def("with_options", &with_options);
}

// As an i32, since no float could leave the guard's scope unchanged in every mode.
int32_t f32_bits(double value) {
  const IeeeArithmetic ieee;
  // The compiler must not move the rounding out of that scope.
  const volatile double given = value;
  const volatile auto bits = std::bit_cast<int32_t>(static_cast<float>(given));
  return bits;
}

void bind_system(nb::module_& module) {
  module.def("f32_bits", &f32_bits);
  module.def("version", &version);
  module.def("prometheus_stats", &prometheus_stats, "The counters in Prometheus' text format.");
  module.def("set_launch_overlap", &set_launch_overlap, "enabled"_a,
             "Whether a launch may begin while the one before it drains (PDL). On at first.");
  module.def(
      "stats",
      [] {
        nb::dict counters;
        for (const Counter& counter : stats()) counters[nb::cast(counter.name)] = counter.value;
        return counters;
      },
      "This process's counters: compiles, disk_hits, launches and others.");
}

}  // namespace
}  // namespace isobit::python

NB_MODULE(_core, module) {
  namespace nb = nanobind;
  using namespace isobit::python;
  // The dispatcher and its plans last as long as the process.
  nb::set_leak_warnings(false);
  PyObject* compile_error = PyErr_NewExceptionWithDoc(
      "isobit.CompileError", "Kernel text is wrong, or the device can't run a construct in it.",
      PyExc_ValueError, nullptr);
  module.attr("CompileError") = nb::handle(compile_error);
  nb::register_exception_translator(translate_error, compile_error);
  bind_kernel(module);
  bind_dispatcher(module);
  bind_sources(module);
  bind_system(module);
  bind_models(module);
  bind_packing(module);
}
