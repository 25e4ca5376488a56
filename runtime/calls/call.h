// The warm path. A call is everything that follows from a kernel and its arguments' types, shapes,
// strides and alignments. Each thread remembers its own, so a repeated call takes no lock.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/calls/aliasing.h"
#include "runtime/calls/kernel_state.h"

namespace isobit::runtime {

class Call {
 public:
  // The thread's earlier call with arguments like these, or else a new one, compiled and loaded.
  static std::shared_ptr<Call> find(KernelState& kernel, std::span<const TensorView> arguments);

  Call(KernelState& kernel, std::span<const TensorView> arguments);

  CallPlan plan() const;
  size_t workspace_bytes() const { return workspace_bytes_; }

  // `arguments` are the ones that it was found by.
  void check(std::span<const TensorView> arguments, Stream stream) const;
  void launch(std::span<const TensorView> arguments, Stream stream, Workspace workspace);
  void launch(std::span<const TensorView> arguments, Stream stream, Allocator& allocator);

 private:
  bool matches(const KernelState& kernel, std::span<const TensorView> arguments) const;
  void run(std::span<const TensorView> views, Stream stream, Workspace workspace) const;
  void check_memory(std::span<const TensorView> views) const;
  void check_workspace(std::span<const TensorView> views, Workspace workspace) const;
  const std::string& name_of(size_t parameter) const;

  uint64_t serial_;
  uint64_t table_generation_;
  size_t argument_count_;
  // The pointers are into the kernel's state. Once that is gone, nothing matches this call.
  Binding binding_;
  const Selection* selection_ = nullptr;  // Null if there is nothing to write.
  Device* device_ = nullptr;
  std::vector<Footprint> footprints_;
  std::vector<int> written_;
  size_t workspace_bytes_ = 0;
  bool has_loaded_indices_ = false;
};

}  // namespace isobit::runtime
