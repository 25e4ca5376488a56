// Tensors that own their memory: compact ones on the host, and guarded, strided ones on a device.
#pragma once

#include <cstdlib>
#include <memory>
#include <span>

#include "runtime/devices/device.h"

namespace isobit::tuner {

// The bytes of a view's elements, and those from its lowest element to its highest.
int64_t value_bytes(const TensorView& view);
int64_t spanned_bytes(const TensorView& view);

// Compact, and at first uninitialised.
class HostTensor {
 public:
  // With the dtype and the shape of `like`.
  explicit HostTensor(const TensorView& like);
  HostTensor clone() const;

  const TensorView& view() const { return view_; }
  std::span<std::byte> bytes() const;
  // A row is a position on the first axis. A scalar has one.
  int64_t rows() const { return view_.rank == 0 ? 1 : view_.shape[0]; }
  std::span<std::byte> row(int64_t index) const;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
  TensorView view_;
};

// Both take any strides. The gaps between a view's elements keep their bytes.
HostTensor download(runtime::Device& device, const TensorView& from);
void upload(runtime::Device& device, const TensorView& to, const HostTensor& from);

// Storage for one or more tensors of one layout, each between two guards.
class DeviceTensor {
 public:
  // The storage of each copy is a multiple of this.
  static constexpr int64_t kGranule = 32768;

  // Each copy has the strides of `layout`, and an address as well aligned as its data pointer.
  DeviceTensor(runtime::Device& device, const TensorView& layout, int64_t copies = 1);

  TensorView view(int64_t copy = 0) const;
  const runtime::Buffer& storage() const { return storage_; }

  // Fills elements, gaps and guards alike.
  void poison(uint8_t byte) const;
  // Whether the first copy's gaps and guards hold nothing but `byte`.
  bool surroundings_hold(uint8_t byte) const;

  // Gives every copy the values of a view with the same layout.
  void replicate(const TensorView& source) const;
  // Takes every byte of a tensor made with the same arguments.
  void assign(const DeviceTensor& source) const;

 private:
  runtime::Device* device_;
  TensorView layout_;
  int64_t origin_;  // Of the first element, in bytes.
  int64_t pitch_;   // From one copy to the next.
  runtime::Buffer storage_;
};

// Bytes before and after a tensor or a workspace that no kernel may write.
inline constexpr int64_t kGuardBytes = 4096;

// Whether `count` bytes of a device's memory hold nothing but `byte`.
bool holds_only(runtime::Device& device, const std::byte* memory, int64_t count, uint8_t byte);

}  // namespace isobit::tuner
