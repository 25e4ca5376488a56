#include "runtime/loading/pipeline.h"

#include <array>

#include "codegen/executable.h"
#include "runtime/calls/specialization.h"
#include "runtime/counters.h"
#include "runtime/loading/code_store.h"
#include "runtime/loading/listings.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/thread_pool.h"

namespace isobit::runtime {
namespace {

constexpr int kMaxTemporaries = 256;
constexpr int64_t kMaxWorkspaceBytes = int64_t{1} << 48;

void check_limits(const codegen::Executable& executable) {
  const language::Program& program = executable.program;
  int temporaries = 0;
  for (const language::Tensor& tensor : program.tensors) {
    temporaries += tensor.role == Role::Temporary;
  }
  if (temporaries > kMaxTemporaries) {
    fail(ErrorKind::Compile, "{} stores {} intermediates, and the limit is {}; split the kernel",
         program.name, temporaries, kMaxTemporaries);
  }
  for (const codegen::Step& step : executable.steps) {
    ISOBIT_ASSERT(step.tensor_maps.size() <= kMaxTensorMaps);
    if (step.arguments.size() <= kMaxLaunchArguments) continue;
    fail(ErrorKind::Compile,
         "{} needs {} addresses, strides and sizes in one launch, and the limit is {}; split its "
         "tensors over several calls",
         program.name, step.arguments.size(), kMaxLaunchArguments);
  }
}

// Where the tensors of one call lie: the arguments, then the temporaries in the workspace.
class Frame {
 public:
  Frame(const language::Program& program, std::span<const TensorView> arguments,
        std::span<const int64_t> dyn, void* workspace)
      : program_(program), arguments_(arguments), dyn_(dyn) {
    auto next = reinterpret_cast<uint64_t>(workspace);
    for (size_t i = arguments.size(); i < program.tensors.size(); ++i) {
      temporaries_[i - arguments.size()] = next;
      next += temporary_bytes(program, program.tensors[i], dyn);
    }
  }

  uint64_t word(const codegen::Step& step, const codegen::Argument& argument) {
    switch (argument.kind) {
      case codegen::Argument::Pointer:
        return address(argument.index);
      case codegen::Argument::Stride:
        return stride(argument.index, argument.axis);
      case codegen::Argument::Size:
        return dyn_[argument.index];
      case codegen::Argument::TensorMap:
        maps_[argument.index] = resolve(step.tensor_maps[argument.index]);
        return reinterpret_cast<uint64_t>(&maps_[argument.index]);
    }
    ISOBIT_UNREACHABLE();
  }

 private:
  uint64_t address(size_t tensor) const {
    if (tensor >= arguments_.size()) return temporaries_[tensor - arguments_.size()];
    return reinterpret_cast<uint64_t>(arguments_[tensor].data);
  }

  int64_t stride(size_t tensor, int axis) const {
    if (tensor < arguments_.size()) return effective_stride(arguments_[tensor], axis);
    int64_t stride = 1;
    for (const language::NodeId inner :
         std::span(program_.tensors[tensor].shape).subspan(axis + 1)) {
      stride *= program_.evaluate(inner, dyn_);
    }
    return stride;
  }

  codegen::ResolvedTensorMap resolve(const codegen::TensorMap& map) const {
    codegen::ResolvedTensorMap view{reinterpret_cast<const char*>(address(map.tensor)),
                                    size_of(program_.tensors[map.tensor].dtype)};
    for (const codegen::TensorMap::Axis& axis : map.axes) {
      const int64_t stride_bytes = stride(map.tensor, axis.axis) * view.element_bytes;
      view.base += axis.start * stride_bytes;
      view.extents[view.rank] = program_.evaluate(axis.extent, dyn_);
      view.strides[view.rank] = axis.step * stride_bytes;
      view.box[view.rank++] = axis.box;
    }
    return view;
  }

  const language::Program& program_;
  std::span<const TensorView> arguments_;
  std::span<const int64_t> dyn_;
  // Left uninitialised: clearing them would cost more than the rest of a call.
  std::array<uint64_t, kMaxTemporaries> temporaries_;
  std::array<codegen::ResolvedTensorMap, kMaxTensorMaps> maps_;
};

}  // namespace

int64_t temporary_bytes(const language::Program& program, const language::Tensor& tensor,
                        std::span<const int64_t> dyn) {
  int64_t bytes = size_of(tensor.dtype);
  for (const language::NodeId extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, program.evaluate(extent, dyn), &bytes) ||
        bytes > kMaxWorkspaceBytes) {
      fail(ErrorKind::Argument, "{}: the intermediate {} would take more than 2^48 bytes",
           program.name, tensor.name);
    }
  }
  return round_up(bytes, codegen::kTemporaryAlignment);
}

int64_t workspace_bytes(const codegen::Executable& executable, std::span<const int64_t> dyn) {
  const language::Program& program = executable.program;
  for (const language::Requirement& requirement : program.requirements) {
    if (program.evaluate(requirement.condition, dyn)) continue;
    fail(ErrorKind::Argument, "{}: these sizes are past a limit: it requires {}", program.name,
         requirement.text);
  }
  int64_t bytes = 0;
  for (const language::Tensor& tensor : program.tensors) {
    if (tensor.role == Role::Temporary) bytes += temporary_bytes(program, tensor, dyn);
  }
  return bytes;
}

Pipeline::Pipeline(Device& device, codegen::Executable executable)
    : device_(&device), executable_(std::move(executable)), functions_(executable_.steps.size()) {
  check_limits(executable_);
  dump_if_asked(executable_);
  parallel_for(std::ssize(functions_),
               [&](int64_t i) { functions_[i] = &load_function(device, executable_.steps[i]); });
}

void Pipeline::run(std::span<const TensorView> arguments, std::span<const int64_t> dyn,
                   void* workspace, Stream stream) const {
  Frame frame(executable_.program, arguments, dyn, workspace);
  std::array<uint64_t, kMaxLaunchArguments> words;
  int launches = 0;
  for (size_t i = 0; i < functions_.size(); ++i) {
    const codegen::Step& step = executable_.steps[i];
    const int64_t blocks = executable_.program.evaluate(step.blocks, dyn);
    if (blocks <= 0) continue;
    const size_t used = step.arguments.size();
    for (size_t j = 0; j < used; ++j) words[j] = frame.word(step, step.arguments[j]);
    device_->launch({*functions_[i], step, blocks, {words.data(), used}}, stream);
    ++launches;
  }
  count(Count::Launches, launches);
}

}  // namespace isobit::runtime
