// Kernels: made from text, compiled on first use, launched on the caller's stream and memory.
// Everything here is thread-safe, and throws isobit::Error.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "isobit/error.h"
#include "isobit/signature.h"
#include "isobit/tensor.h"

namespace isobit {

namespace runtime {
class KernelState;
}

// Supplies the memory that a call needs, on the arguments' device and aligned to 16 bytes or more.
// It must stay valid until the stream has run the call.
class Allocator {
 public:
  virtual ~Allocator();

  // Storage for signature().parameters[parameter]. `view` is compact, and lacks only its data.
  virtual void* output(int parameter, const TensorView& view) = 0;
  // Not called when a call needs none. Its contents don't matter.
  virtual void* workspace(size_t bytes, DeviceId device) = 0;
};

// Scratch memory on the arguments' device, aligned to 16 bytes. Calls that may run at the same time
// need one each.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

// How a call runs.
struct CallPlan {
  Bindings bindings;
  size_t workspace_bytes = 0;
  int launches = 0;
  std::string schedule;
  std::string origin;  // Of the schedule: "forced", "tuned", "bundle", "shipped" or "default".
};

// The forms that a kernel takes as it is compiled. A Report tells of the launches, the workspace
// and missed fusions.
enum class Emit { Ir, Mlir, Source, Llvm, Ptx, Cubin, Hsaco, Report };

// Reads "ir", "mlir" and so on, in any letter case.
Emit parse_emit(std::string_view text);

struct Artifact {
  std::string name;  // The launch's symbol, or the kernel's name for an Ir or a Report.
  std::string bytes;
};

// Cheap to copy. Copies share what has been compiled, so keep a kernel rather than make it again.
//
// `arguments` follow signature().parameters: the inputs and inouts, then all the outputs. Where a
// function says so, the outputs may be left out, and are then taken to be compact and aligned.
class Kernel {
 public:
  // `name` picks one of several kernels in the text. Errors call the text `origin`.
  static Kernel from_source(std::string_view text, std::string_view name = {},
                            std::string_view origin = "<source>");
  // A shipped kernel's name, or "path.kern[:name]".
  static Kernel load(std::string_view name_or_path);
  static std::vector<std::string> shipped_names();

  const Signature& signature() const;
  const std::string& source() const;
  const Bindings& bindings() const;

  // The kernel with more sizes or types fixed: those that no input shows, such as pad's R2.
  Kernel with_bindings(const Bindings& bindings) const;
  // The kernel with one schedule for every call, in place of the tables and the default.
  Kernel with_schedule(std::string_view schedule) const;

  // Compact views of the outputs, with no data. It needs no device and compiles nothing.
  std::vector<TensorView> outputs(std::span<const TensorView> inputs) const;

  // Compiles and loads all that the call needs, and launches nothing. The outputs may be left out.
  // Of the data pointers only the alignment counts, so they may be null.
  CallPlan prepare(std::span<const TensorView> arguments) const;
  // prepare(arguments).workspace_bytes, as cheap as a launch once the call has been seen.
  size_t workspace_bytes(std::span<const TensorView> arguments) const;

  // Enqueues the kernel on a CUstream or hipStream_t; the host runs it at once. It is safe in graph
  // capture. Loading code may wait for the device; a repeated call never waits, locks or allocates.
  void launch(std::span<const TensorView> arguments, void* stream = nullptr,
              Workspace workspace = {}) const;
  // The same, with the workspace from `allocator`, and the outputs too if they are left out.
  void launch(std::span<const TensorView> arguments, void* stream, Allocator& allocator) const;

  // One form of each launch that has that form, for a target such as "sm_90a", "gfx942" or
  // "host". It needs no GPU. Tensors are taken to be compact, and dyn sizes left out to be 128.
  std::vector<Artifact> compile(const Bindings& bindings, std::string_view target, Emit emit) const;

  // For isobit's own layers.
  runtime::KernelState& state() const { return *state_; }

 private:
  explicit Kernel(std::shared_ptr<runtime::KernelState> state) : state_(std::move(state)) {}

  std::shared_ptr<runtime::KernelState> state_;
};

}  // namespace isobit
