#include "runtime/calls/kernel_state.h"

#include <algorithm>
#include <atomic>

#include "runtime/calls/aliasing.h"
#include "runtime/calls/call_log.h"
#include "runtime/counters.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"
#include "support/log.h"
#include "support/text.h"

namespace isobit::runtime {
namespace {

std::atomic<uint64_t> kernels_made = 0;

void check_count(const Signature& signature, size_t count) {
  const size_t all = signature.parameters.size();
  const size_t inputs =
      all - std::ranges::count(signature.parameters, Role::Output, &Parameter::role);
  if (count == inputs || count == all) return;
  fail(ErrorKind::Argument, "{} takes {} and {}, but got {}: {}", signature.name,
       count_of(inputs, "input", "inputs"), count_of(all - inputs, "output", "outputs"),
       count_of(count, "tensor", "tensors"), signature.text);
}

// What is wrong with a view, whatever the kernel.
std::optional<std::string> fault_of(const TensorView& view, Role role) {
  if (view.rank < 0 || view.rank > kMaxRank) {
    return fmt::format("has {} axes; the limit is {}", view.rank, kMaxRank);
  }
  if (static_cast<size_t>(view.dtype) >= kDTypes.size()) return "has an unknown dtype";
  if (view.device.kind > DeviceKind::Hip) return "is on an unknown kind of device";
  int64_t elements = size_of(view.dtype);
  for (const int64_t size : view.sizes()) {
    if (size < 0) return fmt::format("has the negative size {}", size);
    if (__builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements)) {
      return "has sizes that multiply to more than 2^63 bytes";
    }
  }
  if (!footprint_of(view)) return "has sizes and strides that span more than any memory";
  if (reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    return fmt::format("is {}, but its address is not a multiple of {}", name_of(view.dtype),
                       size_of(view.dtype));
  }
  if (role != Role::Input && may_overlap_itself(view)) {
    return "is written, but its strides make its own elements overlap; pass a contiguous tensor";
  }
  return std::nullopt;
}

void check_views(const Signature& signature, std::span<const TensorView> views) {
  for (size_t i = 0; i < views.size(); ++i) {
    const Parameter& parameter = signature.parameters[i];
    if (const auto fault = fault_of(views[i], parameter.role)) {
      fail(ErrorKind::Argument, "{}: {} {}", signature.name, parameter.name, *fault);
    }
    // There is one host, whatever its index: PyTorch's is -1.
    const bool both_on_host =
        views[i].device.kind == DeviceKind::Cpu && views[0].device.kind == DeviceKind::Cpu;
    if (!both_on_host && views[i].device != views[0].device) {
      fail(ErrorKind::Argument, "{}: {} is on {}, but {} is on {}; move them to one device",
           signature.name, parameter.name, to_string(views[i].device), signature.parameters[0].name,
           to_string(views[0].device));
    }
  }
}

std::string variant_key(const Binding& binding, const Signature& signature) {
  std::string key = to_string(without_dyn_sizes(binding.bindings, signature));
  key.append(" ").append(to_string(binding.device));
  for (const TensorView& view : binding.views) {
    const codegen::Layout layout = layout_of(view);
    key += fmt::format(" {:d}{:d}{}", layout.unit_stride, layout.ordinary, layout.alignment);
  }
  return key;
}

}  // namespace

KernelState::KernelState(language::Definition definition, Bindings bindings,
                         std::optional<codegen::Schedule> forced)
    : definition_(std::move(definition)),
      bindings_(std::move(bindings)),
      forced_(std::move(forced)),
      serial_(++kernels_made) {}

Binding KernelState::bind(std::span<const TensorView> arguments) {
  const IeeeArithmetic ieee;
  const Signature& signature = definition_.signature;
  check_count(signature, arguments.size());
  check_views(signature, arguments);
  Binding binding{language::bind(definition_, arguments, bindings_)};
  const Bindings fixed = without_dyn_sizes(binding.bindings, signature);
  binding.program =
      &programs_.get(to_string(fixed), [&] { return language::specialize(definition_, fixed); });
  binding.dyn = language::dyn_values(*binding.program, binding.bindings);
  binding.device = arguments.empty() ? DeviceId() : arguments[0].device;
  binding.views.assign(arguments.begin(), arguments.end());
  for (int i = static_cast<int>(arguments.size()); i < std::ssize(signature.parameters); ++i) {
    binding.views.push_back(compact_view(*binding.program, i, binding.dyn, binding.device));
  }
  if (arguments.size() < binding.views.size()) check_views(signature, binding.views);
  return binding;
}

ScheduleChoice KernelState::choose(const Specialization& specialization,
                                   std::span<const int64_t> dyn) const {
  return forced_ ? ScheduleChoice{*forced_, "forced", true} : choose_schedule(specialization, dyn);
}

const Selection& KernelState::select(const Binding& binding, Device& device) {
  Variant& variant = *variants_.get(variant_key(binding, definition_.signature), [&] {
    auto made = std::make_unique<Variant>();
    made->specialization =
        specialize(definition_, binding.bindings, device.target(), binding.views);
    return made;
  });
  return variant.selections.get({cache::table_generation(), bucket_of(binding.dyn)},
                                [&] { return make_selection(variant, binding, device); });
}

Selection KernelState::make_selection(Variant& variant, const Binding& binding,
                                      Device& device) const {
  const ScheduleChoice choice = choose(variant.specialization, binding.dyn);
  const std::string schedule = codegen::to_string(choice.schedule);
  const std::string call =
      fmt::format("{} with {}", definition_.signature.name, to_string(binding.bindings));
  log(LogLevel::Info, "{} on {}: {} ({}{})", call, to_string(binding.device), schedule,
      choice.origin, choice.exact || choice.origin == "default" ? "" : ", not tuned at this size");
  if (!forced_) count(choice.exact ? Count::TableHits : Count::TableMisses);
  log_call("ISOBIT_CALL_LOG", definition_, binding);
  if (!choice.exact) log_call("ISOBIT_MISS_LOG", definition_, binding);
  try {
    const Pipeline& pipeline = variant.pipelines.get(schedule, [&] {
      return Pipeline(device, variant.specialization.problem, choice.schedule);
    });
    return {&pipeline, schedule, choice.origin};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Environment) throw;
    fail(error.kind(), "{}: {}", call, error.what());
  }
}

}  // namespace isobit::runtime
