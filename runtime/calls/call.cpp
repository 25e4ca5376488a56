#include "runtime/calls/call.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "runtime/calls/index_check.h"
#include "runtime/counters.h"
#include "support/error.h"
#include "support/fork_barrier.h"
#include "support/headroom.h"
#include "support/ieee_arithmetic.h"

namespace isobit::runtime {
namespace {

// A few megabytes a thread. Past it they are forgotten, and found again with no compilation.
constexpr size_t kMaxRememberedCalls = 4096;
constexpr uintptr_t kAlignment = 16;

uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

// All of a view but its sizes, its strides and the high bits of its address.
uint64_t traits_of(const TensorView& view) {
  return address_of(view.data) % kAlignment | static_cast<uint64_t>(view.dtype) << 8 |
         static_cast<uint64_t>(view.device.kind) << 16 |
         static_cast<uint64_t>(view.device.index) << 32;
}

bool is_alike(const TensorView& a, const TensorView& known) {
  if (traits_of(a) != traits_of(known) || a.rank != known.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != known.shape[axis] || a.strides[axis] != known.strides[axis]) return false;
  }
  return true;
}

uint64_t hash_of(uint64_t serial, std::span<const TensorView> arguments) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  uint64_t hash = serial;
  for (const TensorView& view : arguments) {
    hash = hash * kOdd + traits_of(view);
    // The rank hasn't been checked yet.
    for (int axis = 0; axis < std::min(view.rank, kMaxRank); ++axis) {
      hash = (hash * kOdd + view.shape[axis]) * kOdd + view.strides[axis];
    }
  }
  return hash;
}

bool are_apart(const TensorView& a, Footprint of_a, const TensorView& b, Footprint of_b) {
  return address_of(a.data) + of_a.end <= address_of(b.data) + of_b.begin ||
         address_of(b.data) + of_b.end <= address_of(a.data) + of_a.begin || !overlaps(a, b);
}

}  // namespace

std::shared_ptr<Call> Call::find(KernelState& kernel, std::span<const TensorView> arguments) {
  auto& remembered = per_thread<std::unordered_map<uint64_t, std::shared_ptr<Call>>>();
  const uint64_t hash = hash_of(kernel.serial(), arguments);
  const auto found = remembered.find(hash);
  if (found != remembered.end() && found->second->matches(kernel, arguments)) return found->second;
  const ForkBarrier barrier;
  const IeeeArithmetic ieee;
  auto call = std::make_shared<Call>(kernel, arguments);
  if (remembered.size() >= kMaxRememberedCalls) remembered.clear();
  remembered[hash] = call;
  return call;
}

Call::Call(KernelState& kernel, std::span<const TensorView> arguments)
    : serial_(kernel.serial()),
      table_generation_(cache::table_generation()),
      argument_count_(arguments.size()),
      binding_(kernel.bind(arguments)),
      has_loaded_indices_(has_loaded_indices(*binding_.program)) {
  if (binding_.views.size() > kMaxLaunchArguments) {
    fail(ErrorKind::Argument, "{} has {} tensors; the limit is {}", binding_.program->name,
         binding_.views.size(), kMaxLaunchArguments);
  }
  for (int i = 0; i < std::ssize(binding_.views); ++i) {
    footprints_.push_back(*footprint_of(binding_.views[i]));
    const bool is_input = binding_.program->tensors[i].role == Role::Input;
    if (!is_input && footprints_[i].bytes() > 0) written_.push_back(i);
  }
  device_ = &open_device(binding_.device);
  if (written_.empty()) return;
  selection_ = &kernel.select(binding_, *device_);
  workspace_bytes_ = selection_->pipeline->workspace_bytes(binding_.dyn);
}

bool Call::matches(const KernelState& kernel, std::span<const TensorView> arguments) const {
  return serial_ == kernel.serial() && table_generation_ == cache::table_generation() &&
         argument_count_ == arguments.size() &&
         std::equal(arguments.begin(), arguments.end(), binding_.views.begin(), is_alike);
}

CallPlan Call::plan() const {
  if (!selection_) return {.bindings = binding_.bindings, .origin = "default"};
  const codegen::Executable& executable = selection_->pipeline->executable();
  const auto launches = std::ranges::count_if(executable.steps, [&](const codegen::Step& step) {
    return executable.program.evaluate(step.blocks, binding_.dyn) > 0;
  });
  return {binding_.bindings, workspace_bytes_, static_cast<int>(launches), selection_->schedule,
          std::string(selection_->origin)};
}

void Call::check(std::span<const TensorView> arguments, Stream stream) const {
  if (arguments.size() < binding_.views.size()) {
    fail(ErrorKind::Argument, "{}: the output {} is missing; pass it, or an allocator",
         binding_.program->name, name_of(arguments.size()));
  }
  if (!selection_) return;
  check_memory(arguments);
  if (has_loaded_indices_) {
    check_indices_if_asked(*binding_.program, arguments, binding_.dyn, *device_, stream);
  }
}

void Call::launch(std::span<const TensorView> arguments, Stream stream, Workspace workspace) {
  run(arguments, stream, workspace);
}

void Call::launch(std::span<const TensorView> arguments, Stream stream, Allocator& allocator) {
  // The allocator may itself make this very call, so the views change only after its last use.
  std::span<TensorView> views = binding_.views;
  std::array<void*, kMaxLaunchArguments> data;
  for (size_t i = 0; i < arguments.size(); ++i) data[i] = arguments[i].data;
  for (size_t i = arguments.size(); i < views.size(); ++i) {
    views[i].data = nullptr;
    data[i] = allocator.output(static_cast<int>(i), views[i]);
    if (footprints_[i].bytes() > 0 && address_of(data[i]) % kAlignment != 0) {
      fail(ErrorKind::Argument, "{}: the allocator's memory for {} is not aligned to 16 bytes",
           binding_.program->name, name_of(i));
    }
  }
  Workspace workspace{nullptr, workspace_bytes_};
  if (workspace_bytes_ > 0) workspace.data = allocator.workspace(workspace_bytes_, binding_.device);
  for (size_t i = 0; i < views.size(); ++i) views[i].data = data[i];
  run(views, stream, workspace);
}

void Call::run(std::span<const TensorView> views, Stream stream, Workspace workspace) const {
  count(Count::Calls);
  check(views, stream);
  if (!selection_) return;
  if (workspace_bytes_ > 0) check_workspace(views, workspace);
  selection_->pipeline->run(views, binding_.dyn, workspace.data, stream);
}

void Call::check_memory(std::span<const TensorView> views) const {
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].data || footprints_[i].bytes() == 0) continue;
    fail(ErrorKind::Argument, "{}: {} has elements, but its data is null", binding_.program->name,
         name_of(i));
  }
  for (const size_t out : written_) {
    for (size_t i = 0; i < views.size(); ++i) {
      if (i == out || are_apart(views[out], footprints_[out], views[i], footprints_[i])) continue;
      fail(ErrorKind::Argument, "{}: {} is written, but overlaps {}; give it memory of its own",
           binding_.program->name, name_of(out), name_of(i));
    }
  }
}

void Call::check_workspace(std::span<const TensorView> views, Workspace workspace) const {
  const std::string& kernel = binding_.program->name;
  if (!workspace.data || workspace.bytes < workspace_bytes_) {
    fail(ErrorKind::Argument, "{}: this call needs a workspace of {} bytes, but got {}", kernel,
         workspace_bytes_, workspace.data ? workspace.bytes : 0);
  }
  if (address_of(workspace.data) % kAlignment != 0) {
    fail(ErrorKind::Argument, "{}: the workspace is not aligned to 16 bytes", kernel);
  }
  const auto bytes = static_cast<int64_t>(workspace_bytes_);
  const TensorView used{workspace.data, DType::U8, binding_.device, 1, {bytes}, {1}};
  for (size_t i = 0; i < views.size(); ++i) {
    if (are_apart(used, {0, bytes}, views[i], footprints_[i])) continue;
    fail(ErrorKind::Argument, "{}: the workspace overlaps {}", kernel, name_of(i));
  }
}

const std::string& Call::name_of(size_t parameter) const {
  return binding_.program->tensors[parameter].name;
}

}  // namespace isobit::runtime
