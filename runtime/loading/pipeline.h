// One problem under one schedule, compiled and loaded on one device.
#pragma once

#include <span>
#include <vector>

#include "codegen/codegen.h"
#include "runtime/devices/device.h"

namespace isobit::runtime {

// With the padding that aligns the next one.
int64_t temporary_bytes(const language::Program& program, const language::Tensor& tensor,
                        std::span<const int64_t> dyn);

// The bytes that an executable's temporaries take. Throws if its requirements don't hold at `dyn`.
int64_t workspace_bytes(const codegen::Executable& executable, std::span<const int64_t> dyn);

class Pipeline {
 public:
  // Finds each step's code in memory, the bundle or the disk cache, or else compiles it, all in
  // parallel. Several threads may make pipelines at once.
  Pipeline(Device& device, codegen::Executable executable);
  Pipeline(Device& device, const codegen::Problem& problem, const codegen::Schedule& schedule)
      : Pipeline(device, codegen::lower(problem, schedule)) {}

  const codegen::Executable& executable() const { return executable_; }

  int64_t workspace_bytes(std::span<const int64_t> dyn) const {
    return runtime::workspace_bytes(executable_, dyn);
  }

  // Enqueues the steps. It checks and allocates nothing: `arguments` has a view of each parameter,
  // laid out as the problem says, and `workspace` is 16-byte aligned and holds
  // workspace_bytes(dyn).
  void run(std::span<const TensorView> arguments, std::span<const int64_t> dyn, void* workspace,
           Stream stream) const;

 private:
  Device* device_;
  codegen::Executable executable_;
  std::vector<const Function*> functions_;  // For each step.
};

}  // namespace isobit::runtime
