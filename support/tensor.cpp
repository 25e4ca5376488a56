#include "isobit/tensor.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace isobit {
namespace {

constexpr std::array<std::string_view, 3> kDeviceNames{"cpu", "cuda", "hip"};

}  // namespace

DeviceId parse_device(std::string_view text) {
  const std::string lower = lowercase(text);
  const auto parts = split(lower, ':');
  const auto* name = std::ranges::find(kDeviceNames, parts[0] == "host" ? "cpu" : parts[0]);
  const auto index = parts.size() == 2 ? parse_integer(parts[1]) : 0;
  if (name == kDeviceNames.end() || parts.size() > 2 || !index || *index < 0 || *index > 1023) {
    fail(ErrorKind::Argument, "'{}' is not a device; use cpu, cuda[:N] or hip[:N]", text);
  }
  const auto kind = static_cast<DeviceKind>(name - kDeviceNames.begin());
  return {kind, kind == DeviceKind::Cpu ? 0 : static_cast<int>(*index)};
}

std::string to_string(DeviceId device) {
  if (device.kind == DeviceKind::Cpu) return "cpu";
  return fmt::format("{}:{}", kDeviceNames.at(static_cast<int>(device.kind)), device.index);
}

TensorView TensorView::compact(void* data, DType dtype, std::span<const int64_t> shape,
                               DeviceId device) {
  if (shape.size() > kMaxRank) {
    fail(ErrorKind::Argument, "a tensor has {} axes; the limit is {}", shape.size(), kMaxRank);
  }
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride)) {
      fail(ErrorKind::Argument, "a tensor's sizes multiply to more than 2^63 elements");
    }
  }
  return view;
}

int64_t TensorView::elements() const {
  int64_t count = 1;
  for (const int64_t size : sizes()) count *= size;
  return count;
}

std::string to_string(const Bindings& bindings) {
  std::map<std::string_view, std::string> values;
  for (const auto& [name, size] : bindings.sizes) values[name] = std::to_string(size);
  for (const auto& [name, dtype] : bindings.dtypes) values[name] = name_of(dtype);
  std::string text;
  for (const auto& [name, value] : values) {
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, value);
  }
  return text;
}

}  // namespace isobit
