// Where the parts of a packed matrix lie in its storage.
#pragma once

#include <string_view>
#include <vector>

#include "isobit/pack.h"

namespace isobit::runtime {

inline constexpr int64_t kMxfp4Group = 32;
inline constexpr int64_t kNvfp4Group = 16;

// "mxfp4"
std::string_view format_name(PackedFormat format);

// Views of a packed tensor's storage, each with its leading axes.
struct PackedParts {
  std::vector<TensorView> codes;  // As the language passes a `packed` tensor, or the plain weights.
  std::optional<TensorView> scales;
  std::optional<TensorView> zeros;
  std::optional<TensorView> global_scales;  // One for each row.
};

PackedParts parts_of(const Packed& packed);

// The same view, this many bytes further on. The data may be null.
TensorView moved_by(TensorView view, int64_t bytes);

}  // namespace isobit::runtime
