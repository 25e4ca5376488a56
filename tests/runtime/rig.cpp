#include "tests/runtime/rig.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "runtime/calls/aliasing.h"
#include "support/error.h"
#include "support/float16.h"
#include "support/thread_pool.h"

namespace isobit::testing {
namespace {

// Calls visit(element) in row-major order on a host copy of the view's memory, and copies it back.
void visit_elements(runtime::Device& device, const TensorView& view,
                    FunctionRef<void(void*)> visit) {
  const runtime::Footprint footprint = *runtime::footprint_of(view);
  if (footprint.bytes() > 1 << 24 && view.shape[0] > 1) {
    for (int64_t row = 0; row < view.shape[0]; ++row) {
      visit_elements(device, rows_of(view, row, 1), visit);
    }
    return;
  }
  std::vector<std::byte> copy(footprint.bytes());
  std::byte* lowest = static_cast<std::byte*>(view.data) + footprint.begin;
  device.download(copy.data(), lowest, copy.size(), nullptr);
  for (int64_t element = 0, count = view.elements(); element < count; ++element) {
    int64_t offset = 0;
    for (int64_t axis = view.rank - 1, rest = element; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    visit(&copy[offset * size_of(view.dtype) - footprint.begin]);
  }
  device.upload(lowest, copy.data(), copy.size(), nullptr);
}

}  // namespace

Bindings bf16(std::map<std::string, int64_t, std::less<>> sizes) {
  return {std::move(sizes), {{"F", DType::BF16}}};
}

void write_tensor(runtime::Device& device, const TensorView& to,
                  const TensorView& compact_on_host) {
  const int bytes = size_of(to.dtype);
  const auto* next = static_cast<const std::byte*>(compact_on_host.data);
  visit_elements(device, to, [&](void* element) {
    std::memcpy(element, next, bytes);
    next += bytes;
  });
}

Bits read_tensor(runtime::Device& device, const TensorView& from) {
  Bits bits;
  visit_elements(device, from, [&](void* at) { bits.push_back(load_bits(at, from.dtype)); });
  return bits;
}

TensorView rows_of(TensorView view, int64_t first, int64_t count) {
  view.data = static_cast<std::byte*>(view.data) + first * view.strides[0] * size_of(view.dtype);
  view.shape[0] = count;
  return view;
}

Rig::Rig(runtime::Device& device, Kernel kernel, const Bindings& bindings)
    : device_(device),
      kernel_(std::move(kernel)),
      bindings_(bindings),
      program_(language::specialize(runtime::definition_of(kernel_), bindings)),
      dyn_(language::dyn_values(program_, bindings)),
      host_(program_, dyn_) {
  for (int i = 0; i < std::ssize(program_.tensors); ++i) {
    TensorView view = runtime::compact_view(program_, i, dyn_, device.info().id);
    view.data = allocate(view.elements() * size_of(view.dtype));
    arguments_.push_back(view);
  }
}

size_t Rig::find(std::string_view name) const {
  const auto tensor = std::ranges::find(program_.tensors, name, &language::Tensor::name);
  ISOBIT_ASSERT(tensor != program_.tensors.end());
  return tensor - program_.tensors.begin();
}

// On the host, only the pages that are touched take memory, so a view may span gigabytes.
std::byte* Rig::allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (device_.target().is_gpu()) {
    const auto buffer = std::make_shared<runtime::Buffer>(device_, bytes);
    memory_.push_back(buffer);
    return buffer->data();
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ISOBIT_ASSERT(memory != MAP_FAILED);
  memory_.emplace_back(memory, [bytes](void* mapped) { munmap(mapped, bytes); });
  return static_cast<std::byte*>(memory);
}

Rig& Rig::set(std::string_view name, const std::vector<double>& values) {
  host_.set(name, values);
  return *this;
}

Rig& Rig::place(std::string_view name, const std::vector<int64_t>& strides, int64_t offset) {
  TensorView& view = argument(name);
  std::ranges::copy(strides, view.strides.begin());
  const runtime::Footprint footprint = *runtime::footprint_of(view);
  const int64_t gap = offset * size_of(view.dtype);
  view.data = allocate(gap + footprint.bytes()) + gap - footprint.begin;
  return *this;
}

Workspace Rig::workspace(const Kernel& kernel) {
  const size_t bytes = kernel.workspace_bytes(arguments_);
  std::byte* memory = allocate(static_cast<int64_t>(bytes));
  device_.fill(memory, 0xff, bytes, nullptr);
  device_.synchronize(nullptr);
  return {memory, bytes};
}

void Rig::upload() {
  for (size_t i = 0; i < arguments_.size(); ++i) {
    write_tensor(device_, arguments_[i], host_.view(program_.tensors[i].name));
  }
}

Bits Rig::actual() {
  Bits bits;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (program_.tensors[i].role == Role::Input) continue;
    std::ranges::copy(read_tensor(device_, arguments_[i]), std::back_inserter(bits));
  }
  return bits;
}

Bits Rig::expected() {
  HostTensors copy(program_, dyn_);
  for (const language::Tensor& tensor : program_.tensors) {
    write_tensor(runtime::open_device({}), copy.view(tensor.name), host_.view(tensor.name));
  }
  copy.interpret({.unit = device_.target().unit});
  Bits bits;
  for (const language::Tensor& tensor : program_.tensors) {
    if (tensor.role == Role::Input) continue;
    std::ranges::copy(copy.bits(tensor.name), std::back_inserter(bits));
  }
  return bits;
}

std::vector<Kernel> Rig::main_loops() {
  const language::Definition& definition = runtime::definition_of(kernel_);
  const Bindings bindings = language::bind(definition, arguments_, kernel_.bindings());
  const std::vector<int64_t> dyn = language::dyn_values(program_, bindings);
  const codegen::Problem problem =
      runtime::specialize(definition, bindings, device_.target(), arguments_).problem;
  std::vector<std::vector<codegen::StageSchedule>> stages;
  std::set<std::string> routes;
  for (int stage = 0; stage < std::ssize(problem.plan.stages); ++stage) {
    stages.push_back(codegen::stage_schedules(problem, stage, dyn));
    for (const codegen::StageSchedule& candidate : stages.back()) routes.insert(candidate.route);
  }
  routes.erase("map");
  std::vector<Kernel> kernels{kernel_};
  for (const std::string& route : routes) {
    codegen::Schedule schedule;
    for (const auto& candidates : stages) {
      const auto found = std::ranges::find(candidates, route, &codegen::StageSchedule::route);
      schedule.push_back(found == candidates.end() ? candidates.front() : *found);
    }
    kernels.push_back(kernel_.with_schedule(codegen::to_string(schedule)));
  }
  parallel_for(std::ssize(kernels), [&](int64_t i) { kernels[i].prepare(arguments_); });
  return kernels;
}

Bits Rig::expect_exact() {
  Bits wanted = expected();
  for (const Kernel& kernel : main_loops()) {
    upload();
    kernel.launch(arguments_, nullptr, workspace(kernel));
    EXPECT_EQ(actual(), wanted) << program_.name << " with " << to_string(bindings_) << " under "
                                << kernel.prepare(arguments_).schedule;
  }
  return wanted;
}

void OnEachDevice::SetUp() {
  try {
    device();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
}

}  // namespace isobit::testing
