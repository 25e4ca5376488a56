#include "reference/memory.h"

#include <cstring>

#include "reference/vectorize.h"

namespace isobit::reference {
namespace {

// Calls `body` with a zero of the unsigned type that is as wide as the dtype.
template <typename Body>
void with_width(DType dtype, Body body) {
  if (size_of(dtype) == 1) return body(uint8_t{});
  if (size_of(dtype) == 2) return body(uint16_t{});
  if (size_of(dtype) == 4) return body(uint32_t{});
  body(uint64_t{});
}

[[gnu::always_inline]] inline Word advance(Word offset, uint64_t index, uint64_t size,
                                           uint64_t pitch) {
  return offset != kNowhere && index < size ? static_cast<Word>(offset + index * pitch) : kNowhere;
}

ISOBIT_VECTORIZED void advance_lanes(Word* offsets, const Word* indices, int lanes, int64_t size,
                                     int64_t pitch) {
  for (int i = 0; i < lanes; ++i) offsets[i] = advance(offsets[i], indices[i], size, pitch);
}

}  // namespace

Lanes locate(const TensorView& tensor, std::span<const Lanes> indices) {
  const auto pitch = [&](int axis) { return tensor.strides[axis] * size_of(tensor.dtype); };
  Word shared = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (indices[axis].size() > 1) continue;
    shared = advance(shared, indices[axis][0], tensor.shape[axis], pitch(axis));
  }
  Lanes offsets = Lanes::unset(common_size(indices));
  std::ranges::fill(offsets, shared);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (indices[axis].size() == 1) continue;
    advance_lanes(offsets.begin(), indices[axis].begin(), offsets.size(), tensor.shape[axis],
                  pitch(axis));
  }
  return offsets;
}

Lanes load(const TensorView& tensor, const Lanes& offsets) {
  Lanes values = Lanes::unset(offsets.size());
  with_width(tensor.dtype, [&](auto zero) {
    const auto* data = static_cast<const std::byte*>(tensor.data);
    Word* value = values.begin();
    for (const Word offset : offsets) {
      auto element = zero;
      if (offset != kNowhere) std::memcpy(&element, data + offset, sizeof element);
      *value++ = static_cast<Word>(element);
    }
  });
  return values;
}

void store(const TensorView& tensor, const Lanes& offsets, const Lanes& conditions,
           const Lanes& values) {
  const int lanes = std::max({offsets.size(), conditions.size(), values.size()});
  with_width(tensor.dtype, [&](auto zero) {
    auto* data = static_cast<std::byte*>(tensor.data);
    for (int i = 0; i < lanes; ++i) {
      if (conditions[i] == 0 || offsets[i] == kNowhere) continue;
      const auto element = static_cast<decltype(zero)>(values[i]);
      std::memcpy(data + offsets[i], &element, sizeof element);
    }
  });
}

}  // namespace isobit::reference
