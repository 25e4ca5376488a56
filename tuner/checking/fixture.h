// The memory that a subject runs on: its inputs, on the host and on the device, its guarded outputs
// and its workspace.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/loading/pipeline.h"
#include "tuner/cases/subject.h"
#include "tuner/checking/inputs.h"
#include "tuner/checking/usage.h"

namespace isobit::tuner {

// The values that an input or an inout starts with.
struct Input {
  HostTensor values;
  TensorView view;  // On the device.
  // These are absent if the tensor is the caller's.
  std::optional<DeviceTensor> storage;
  std::optional<Recipe> recipe;
};

// The last fixture's inputs, which the next one takes over where it would make the same. A sweep
// over token counts thus generates its weights once.
using InputStock = std::vector<std::shared_ptr<const Input>>;

// What generated inputs hold.
enum class Mix {
  Ordinary,
  Odd,       // Special floats and bad indices too.
  Positive,  // No float is special or negative, for a kernel that takes their logarithm or root.
};

class Fixture {
 public:
  Fixture(runtime::Device& device, const Subject& subject, Mix mix, InputStock& stock);

  runtime::Device& device() const { return device_; }
  const Subject& subject() const { return subject_; }
  const std::vector<TensorUse>& uses() const { return uses_; }
  const Work& work() const { return work_; }

  // Each has an entry for each parameter, and an inout is in both.
  const InputStock& inputs() const { return inputs_; }
  const std::vector<std::optional<DeviceTensor>>& outputs() const { return outputs_; }
  const std::vector<TensorView>& arguments() const { return arguments_; }

  // Runs on poisoned outputs and workspace, and on the inouts' first values, and waits.
  void run(const runtime::Pipeline& pipeline);
  // After a run, whether nothing was written around the workspace, or around an output.
  bool is_workspace_intact(const runtime::Pipeline& pipeline) const;
  bool is_output_intact(size_t parameter) const;

  // Room for the pipeline, valid while the pointer is held.
  std::shared_ptr<void> workspace(const runtime::Pipeline& pipeline);

 private:
  Recipe recipe_for(size_t parameter, Mix mix) const;
  void make_inputs(Mix mix, InputStock& stock);

  runtime::Device& device_;
  const Subject& subject_;
  std::vector<TensorUse> uses_;
  Work work_;
  InputStock inputs_;
  std::vector<std::optional<DeviceTensor>> outputs_;
  std::vector<TensorView> arguments_;
  std::shared_ptr<runtime::Buffer> workspace_;
};

}  // namespace isobit::tuner
