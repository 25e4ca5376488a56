// Tuning, and running the reference, on a caller's own tensors.

#include "isobit/tuning.h"
#include "reference/reference.h"
#include "runtime/calls/kernel_state.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/fork_barrier.h"
#include "support/ieee_arithmetic.h"
#include "tuner/search/tasks.h"

namespace isobit {
namespace {

runtime::Binding bind_with_data(const Kernel& kernel, std::span<const TensorView> arguments) {
  runtime::Binding binding = kernel.state().bind(arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].data || arguments[i].elements() == 0) continue;
    fail(ErrorKind::Argument, "{}: {} has elements, but its data is null", kernel.signature().name,
         kernel.signature().parameters[i].name);
  }
  return binding;
}

}  // namespace

Result tune(const Kernel& kernel, std::span<const TensorView> arguments,
            const TaskOptions& options) {
  const ForkBarrier barrier;
  const IeeeArithmetic ieee;
  tuner::Workbench workbench(runtime::open_device(bind_with_data(kernel, arguments).device));
  return tuner::perform(Task::Tune, tuner::subject_of(kernel, arguments, workbench.device.target()),
                        options, workbench);
}

void run_reference(const Kernel& kernel, std::span<const TensorView> arguments,
                   std::string_view target) {
  const IeeeArithmetic ieee;
  const Signature& signature = kernel.signature();
  if (arguments.size() != signature.parameters.size()) {
    fail(ErrorKind::Argument, "{} takes {} tensors, outputs included, but got {}", signature.name,
         signature.parameters.size(), arguments.size());
  }
  const runtime::Binding binding = bind_with_data(kernel, arguments);
  runtime::Device& device = runtime::open_device(binding.device);
  const reference::Options options{
      .unit = target.empty() ? device.target().unit : find_target(target).unit,
      .check_indices = flag_variable("ISOBIT_CHECK_INDICES")};

  std::vector<tuner::HostTensor> copies;
  std::vector<TensorView> views;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_output = signature.parameters[i].role == Role::Output;
    copies.push_back(is_output ? tuner::HostTensor(arguments[i])
                               : tuner::download(device, arguments[i]));
    views.push_back(copies.back().view());
  }
  reference::interpret(*binding.program, views, binding.dyn, options);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (signature.parameters[i].role != Role::Input) tuner::upload(device, arguments[i], copies[i]);
  }
}

}  // namespace isobit
