#include "tuner/checking/fixture.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace isobit::tuner {
namespace {

// A NaN in every float dtype but e4m3fnuz, and -1 as an index, so that a stray read spreads.
constexpr uint8_t kReadPoison = 0xff;
// Not a NaN, so that a NaN written over it shows.
constexpr uint8_t kWritePoison = 0xa5;

void check_room(const runtime::Device& device, const Subject& subject) {
  int64_t bytes = 0;
  for (const TensorView& view : subject.views) bytes += spanned_bytes(view);
  // The reference needs the values on the host too.
  if (device.info().id.kind == DeviceKind::Cpu) bytes *= 2;
  if (device.info().memory_bytes > 0 && bytes > device.info().memory_bytes) {
    fail(ErrorKind::OutOfMemory, "its tensors need {} MiB, and {} has {} MiB", bytes >> 20,
         to_string(device.info().id), device.info().memory_bytes >> 20);
  }
}

bool is_laid_out_as(const TensorView& placed, const TensorView& layout) {
  const auto misalignment = [](const TensorView& view) {
    return reinterpret_cast<uintptr_t>(view.data) % 256;
  };
  return placed.strides == layout.strides && misalignment(placed) == misalignment(layout);
}

Input generate_input(runtime::Device& device, const Recipe& recipe, const TensorView& layout) {
  HostTensor values = generate(recipe);
  DeviceTensor storage(device, layout);
  storage.poison(kReadPoison);
  const TensorView view = storage.view();
  upload(device, view, values);
  // Where strides make elements meet, as in a broadcast, only one of their values is left.
  if (view.strides != values.view().strides) values = download(device, view);
  return {std::move(values), view, std::move(storage), recipe};
}

}  // namespace

Fixture::Fixture(runtime::Device& device, const Subject& subject, Mix mix, InputStock& stock)
    : device_(device),
      subject_(subject),
      uses_(usage_of(subject.specialization.program, subject.dyn)),
      work_(
          work_of(subject.specialization.problem.plan.program, subject.dyn, device.target().unit)),
      inputs_(subject.views.size()),
      outputs_(subject.views.size()) {
  check_room(device, subject);
  make_inputs(mix, stock);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (subject.specialization.program.tensors[i].role != Role::Input) {
      outputs_[i].emplace(device, subject.views[i]);
    }
    arguments_.push_back(outputs_[i] ? outputs_[i]->view() : inputs_[i]->view);
  }
}

Recipe Fixture::recipe_for(size_t parameter, Mix mix) const {
  const language::Program& program = subject_.specialization.program;
  const language::Tensor& tensor = program.tensors[parameter];
  const TensorUse& use = uses_[parameter];
  const auto shape = subject_.views[parameter].sizes();
  Recipe recipe{.dtype = tensor.dtype,
                .shape = {shape.begin(), shape.end()},
                .seed = parameter,
                .deviation = use.deviation.value_or(1 / std::sqrt(std::max<int64_t>(use.terms, 1))),
                .is_positive = mix == Mix::Positive,
                .series = use.series,
                .encoding = tensor.encoding};
  if (!use.indexed.empty()) {
    recipe.positions = std::ranges::min(use.indexed, {}, &TensorUse::Axis::extent).extent;
    recipe.is_partial_map = use.is_looked_up && shape.back() > recipe.positions;
    recipe.routing = subject_.routing;
  } else if (tensor.is_index) {
    // It holds lengths or bounds, which are compared with positions on some axis.
    recipe.positions = 1;
    for (const TensorView& view : subject_.views) {
      recipe.positions = std::max(*recipe.positions, std::ranges::max(view.shape) + 1);
    }
  } else if (tensor.encoding == language::Encoding::Plain) {
    recipe.positions = use.below;
  }
  if (mix != Mix::Odd) return recipe;
  const bool has_dyn_rows = !tensor.shape.empty() && !program.constant(tensor.shape[0]);
  recipe.oddities = !use.is_reduced ? Oddities::Everywhere
                    : has_dyn_rows  ? Oddities::InOneRow
                                    : Oddities::Finite;
  return recipe;
}

void Fixture::make_inputs(Mix mix, InputStock& stock) {
  const auto& tensors = subject_.specialization.program.tensors;
  for (size_t i = 0; i < std::min(inputs_.size(), stock.size()); ++i) {
    if (stock[i] && tensors[i].role != Role::Output && !subject_.has_callers_inputs &&
        stock[i]->recipe == recipe_for(i, mix) &&
        is_laid_out_as(stock[i]->view, subject_.views[i])) {
      inputs_[i] = stock[i];
    }
  }
  stock.clear();  // First, so that two models' weights are never held at once.
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i] || tensors[i].role == Role::Output) continue;
    const TensorView& view = subject_.views[i];
    inputs_[i] = std::make_shared<Input>(subject_.has_callers_inputs
                                             ? Input{download(device_, view), view}
                                             : generate_input(device_, recipe_for(i, mix), view));
  }
  stock = inputs_;
}

std::shared_ptr<void> Fixture::workspace(const runtime::Pipeline& pipeline) {
  const int64_t bytes = pipeline.workspace_bytes(subject_.dyn) + 2 * kGuardBytes;
  if (!workspace_ || workspace_->bytes() < bytes) {
    workspace_.reset();
    // With some to spare, since schedules differ by their scratch tensors only.
    workspace_ = std::make_shared<runtime::Buffer>(device_, bytes + bytes / 16);
  }
  return {workspace_, workspace_->data() + kGuardBytes};
}

void Fixture::run(const runtime::Pipeline& pipeline) {
  const std::shared_ptr<void> scratch = workspace(pipeline);
  device_.fill(workspace_->data(), kReadPoison, workspace_->bytes(), nullptr);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i]) continue;
    outputs_[i]->poison(kWritePoison);
    if (!inputs_[i]) continue;
    // A copy on the device would bring the gaps between the elements along.
    if (spanned_bytes(arguments_[i]) == value_bytes(arguments_[i])) {
      outputs_[i]->replicate(inputs_[i]->view);
    } else {
      upload(device_, arguments_[i], inputs_[i]->values);
    }
  }
  pipeline.run(arguments_, subject_.dyn, scratch.get(), nullptr);
  device_.synchronize(nullptr);
}

bool Fixture::is_workspace_intact(const runtime::Pipeline& pipeline) const {
  const std::byte* end = workspace_->data() + kGuardBytes + pipeline.workspace_bytes(subject_.dyn);
  return holds_only(device_, workspace_->data(), kGuardBytes, kReadPoison) &&
         holds_only(device_, end, kGuardBytes, kReadPoison);
}

bool Fixture::is_output_intact(size_t parameter) const {
  return outputs_[parameter]->surroundings_hold(kWritePoison);
}

}  // namespace isobit::tuner
