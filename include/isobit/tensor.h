// Views of the caller's memory, and the values that fix a kernel's sizes and types.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "isobit/dtype.h"

namespace isobit {

inline constexpr int kMaxRank = 8;

enum class DeviceKind : uint8_t { Cpu, Cuda, Hip };

struct DeviceId {
  DeviceKind kind = DeviceKind::Cpu;
  int index = 0;

  friend bool operator==(DeviceId, DeviceId) = default;
};

// "cpu", "cuda[:N]" or "hip[:N]".
DeviceId parse_device(std::string_view text);
std::string to_string(DeviceId device);

// Owns nothing. Strides count elements, and may be zero or negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::F32;
  DeviceId device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  // A row-major view with no gaps.
  static TensorView compact(void* data, DType dtype, std::span<const int64_t> shape,
                            DeviceId device = {});

  std::span<const int64_t> sizes() const { return {shape.data(), static_cast<size_t>(rank)}; }
  int64_t elements() const;
};

// Values for a kernel's sizes and type parameters. An `index` tensor's dtype, i32 or i64, goes
// under the tensor's own name and defaults to i64.
struct Bindings {
  std::map<std::string, int64_t, std::less<>> sizes;
  std::map<std::string, DType, std::less<>> dtypes;

  friend bool operator==(const Bindings&, const Bindings&) = default;
};

// "D=4096 F=bf16", sorted by name.
std::string to_string(const Bindings& bindings);

}  // namespace isobit
