// What the runtime and the tuner need of a processor. The host, CUDA, HIP and the tests' emulator
// each implement it. All its functions are thread-safe, and work whichever device is current.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "codegen/executable.h"
#include "isobit/tensor.h"
#include "support/once_map.h"
#include "support/target.h"

namespace isobit::runtime {

// A CUstream or a hipStream_t. Null is the default stream.
using Stream = void*;

struct DeviceInfo {
  DeviceId id;
  std::string name;
  Target target;       // With this device's own processor count and shared memory.
  std::string driver;  // "CUDA 13.0"
  int64_t memory_bytes = 0;
  int64_t l2_bytes = 0;              // The last-level cache.
  double bytes_per_microsecond = 0;  // What its memory is rated at, or 0 if the driver can't say.
  // An NVIDIA GPU's own, such as 103, where its target may be an earlier one. Otherwise 0.
  int compute_capability = 0;
};

// "sm_90a-132": the architecture and the processor count, which unlike a name survive
// virtualisation.
std::string sku_of(const Target& target);
// Reads a SKU, or a target's name, which stands for its typical SKU; "host" is this machine.
Target parse_sku(std::string_view text);

// Loaded code. Each device has its own subclass.
class Function {
 public:
  virtual ~Function() = default;
};

// What one launch may have. A GPU's parameters must fit in 4 KiB.
inline constexpr int kMaxLaunchArguments = 512;
inline constexpr int kMaxTensorMaps = 8;

struct Launch {
  const Function& function;
  const codegen::Step& step;
  int64_t blocks;  // At least 1.
  // A word for each of step.arguments. A tensor map's is the address of a ResolvedTensorMap
  // (codegen/emulation.h), which lives until launch() returns.
  std::span<const uint64_t> arguments;
};

// Work that was enqueued once and can be run many times: a graph on a GPU.
class Recording {
 public:
  virtual ~Recording() = default;

  // Runs it on the default stream, waits, and returns the device's time in microseconds.
  virtual double replay() = 0;
};

// The defaults suit a device that runs each launch at once, in the process's own memory.
class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  Device(const Device&) = delete;
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  const Target& target() const { return info_.target; }

  // Aligned to 256 bytes. Throws ErrorKind::OutOfMemory.
  virtual void* allocate(size_t bytes);
  virtual void release(void* memory) noexcept;

  // These run in order on the stream. The first two wait until they are done.
  virtual void upload(void* to, const void* from_host, size_t bytes, Stream stream);
  virtual void download(void* to_host, const void* from, size_t bytes, Stream stream);
  virtual void copy(void* to, const void* from, size_t bytes, Stream stream);
  virtual void fill(void* to, uint8_t byte, size_t bytes, Stream stream);

  virtual Stream create_stream() { return nullptr; }
  virtual void destroy_stream(Stream /*stream*/) noexcept {}
  // Throws ErrorKind::Environment if the stream's work faulted.
  virtual void synchronize(Stream /*stream*/) {}
  virtual bool is_capturing(Stream /*stream*/) { return false; }

  // The form of `code` that loads fastest, which is what the disk cache keeps: PTX becomes a cubin.
  virtual codegen::Code assemble(codegen::Code code) { return code; }
  // The function step.unit.symbol. It must not disturb a graph capture in progress.
  virtual std::unique_ptr<Function> load(const codegen::Code& code, const codegen::Step& step) = 0;
  // It allocates nothing, and overlaps launches if the target can and launch_overlap() says so.
  virtual void launch(const Launch& launch, Stream stream) = 0;

  // Records what `enqueue` puts on the stream that it is given. A device without graphs calls it
  // on every replay, so what it refers to must outlive the recording.
  virtual std::unique_ptr<Recording> record(std::function<void(Stream)> enqueue);

  // The functions loaded so far, by a hash of their identity. None is unloaded while the device
  // lives, because a captured graph may hold it.
  OnceMap<std::string, std::unique_ptr<Function>>& functions() { return functions_; }

 private:
  DeviceInfo info_;
  OnceMap<std::string, std::unique_ptr<Function>> functions_;
};

// The process's own device of that id. Throws ErrorKind::Environment, with the cause, if it is
// absent.
Device& open_device(DeviceId id);

// See isobit::set_launch_overlap().
bool launch_overlap();

// Device memory that is released at the end of its scope.
class Buffer {
 public:
  Buffer(Device& device, size_t bytes)
      : memory_(device.allocate(bytes), {&device}), bytes_(bytes) {}

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  size_t bytes() const { return bytes_; }

 private:
  struct Release {
    Device* device;
    void operator()(void* memory) const { device->release(memory); }
  };

  std::unique_ptr<void, Release> memory_;
  size_t bytes_;
};

}  // namespace isobit::runtime
