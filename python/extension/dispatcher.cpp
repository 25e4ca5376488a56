#include "dispatcher.h"

#include <optional>
#include <string>
#include <utility>

#include "isobit/arguments.h"
#include "isobit/tuning.h"
#include "support/ieee_arithmetic.h"

namespace isobit::python {
namespace {

// Above the number of batch sizes that a server sees, times its operations.
constexpr size_t kMostPlans = 1 << 14;

thread_local std::optional<std::string> interpreted_target;

// The framework's allocator orders reuse on the stream, so the workspace may be released as soon as
// the kernel is enqueued.
class FrameworkWorkspace final : public Allocator {
 public:
  FrameworkWorkspace(const DispatchPlan& plan, Borrower& borrower)
      : plan_(plan), borrower_(borrower) {}

  void* output(int, const TensorView&) override {
    throw Error(ErrorKind::Internal, "a plan left out an output");
  }

  void* workspace(size_t bytes, DeviceId) override {
    const nb::gil_scoped_acquire locked;
    tensor_ = plan_.workspace(bytes);
    return borrower_.borrow(tensor_, Origin::Allocator).data();
  }

 private:
  const DispatchPlan& plan_;
  Borrower& borrower_;
  nb::object tensor_;
};

void* current_stream(const DispatchPlan& plan, const Borrowed& tensor) {
  if (!tensor.table) return reinterpret_cast<void*>(nb::cast<uintptr_t>(plan.stream()));
  void* stream = nullptr;
  const auto [type, id] = tensor.tensor.device;
  if (tensor.table->current_work_stream(type, id, &stream) != 0) throw nb::python_error();
  return stream;
}

template <typename Body>
void with_callers_names(const DispatchPlan& plan, const Body& body) {
  try {
    const nb::gil_scoped_release unlocked;
    body();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Argument) throw;
    const auto message = nb::steal(PyUnicode_FromFormat("%s", error.what()));
    throw nb::value_error(nb::str(plan.explain(message)).c_str());
  }
}

}  // namespace

nb::object Dispatcher::find_plan(nb::handle planner, nb::handle options, const nb::args& tensors,
                                 Bound& bound) {
  // Options are compared here, and a planner rounds a Python float such as `eps` to an f32.
  const IeeeArithmetic ieee;
  nb::object key;
  try {
    borrower_.borrow_all(tensors, Origin::Caller, bound.tensors);
    std::string layouts;
    layouts.reserve(80 * bound.tensors.size());
    for (const Borrowed& tensor : bound.tensors) tensor.append_layout(layouts);
    key = nb::make_tuple(planner, options, nb::bytes(layouts.data(), layouts.size()));
    if (PyObject* known = PyDict_GetItemWithError(plans_.ptr(), key.ptr())) {
      return nb::borrow(known);
    }
    if (PyErr_Occurred()) throw nb::python_error();
  } catch (const std::exception&) {
    // The planner meets the same fault, and knows the argument's name.
    planner(options, *tensors);
    throw;
  }
  nb::object plan = planner(options, *tensors);
  if (plans_.size() >= kMostPlans) forget_plans();
  plans_[key] = plan;
  return plan;
}

void Dispatcher::complete(const DispatchPlan& plan, Bound& bound) {
  bound.allocated = plan.allocate();
  borrower_.borrow_all(bound.allocated, Origin::Allocator, bound.tensors);
  bound.views = plan.views;
  for (size_t i = 0; i < bound.views.size(); ++i) {
    const auto offset = reinterpret_cast<uintptr_t>(plan.views[i].data);
    bound.views[i].data =
        static_cast<std::byte*>(bound.tensors.at(plan.sources[i]).data()) + offset;
  }
}

Dispatcher::Bound Dispatcher::bind(const DispatchPlan& plan, const nb::tuple& tensors) {
  Bound bound;
  borrower_.borrow_all(tensors, Origin::Caller, bound.tensors);
  complete(plan, bound);
  return bound;
}

template <typename Use>
nb::object Dispatcher::follow_plan(nb::handle planner, nb::handle options, const nb::args& tensors,
                                   const Use& use) {
  Bound bound;
  bound.tensors.reserve(2 * tensors.size());
  const nb::object found = find_plan(planner, options, tensors, bound);
  const DispatchPlan& plan = *nb::inst_ptr<DispatchPlan>(found);
  complete(plan, bound);
  if (plan.kernel) use(plan, bound, current_stream(plan, bound.tensors[plan.sources.front()]));
  return bound.allocated;
}

nb::object Dispatcher::call(nb::handle planner, nb::handle options, const nb::args& tensors) {
  const auto launch = [&](const DispatchPlan& plan, Bound& bound, void* stream) {
    const auto with = [&](auto&& workspace) {
      with_callers_names(plan, [&] {
        if (!interpreted_target) return plan.kernel->launch(bound.views, stream, workspace);
        if (bound.views.front().device.kind != DeviceKind::Cpu) {
          throw Error(ErrorKind::Argument, "an interpreted call takes tensors on the CPU");
        }
        run_reference(*plan.kernel, bound.views, *interpreted_target);
      });
    };
    if (plan.workspace_source < 0) return with(FrameworkWorkspace(plan, borrower_));
    with(Workspace{bound.tensors.at(plan.workspace_source).data(), plan.workspace_bytes});
  };
  return follow_plan(planner, options, tensors, launch);
}

std::optional<std::string> Dispatcher::interpret(std::optional<std::string> target) {
  return std::exchange(interpreted_target, std::move(target));
}

void Dispatcher::check(nb::handle planner, nb::handle options, const nb::args& tensors) {
  follow_plan(planner, options, tensors, [](const DispatchPlan& plan, Bound& bound, void* stream) {
    with_callers_names(plan, [&] { check_arguments(*plan.kernel, bound.views, stream); });
  });
}

}  // namespace isobit::python
