#include "tuner/floor.h"

#include <algorithm>
#include <map>

#include "support/float16.h"

namespace isobit::tuner {
namespace {

// The share of an axis that these indices name.
double coverage(const HostTensor& indices, int64_t extent) {
  const DType dtype = indices.view().dtype;
  std::vector<double> named;
  for (size_t at = 0; at < indices.bytes().size(); at += size_of(dtype)) {
    const double index = load_double(&indices.bytes()[at], dtype);
    if (index >= 0 && index < extent) named.push_back(index);
  }
  std::ranges::sort(named);
  const auto distinct = std::ranges::unique(named).begin() - named.begin();
  return static_cast<double>(distinct) / static_cast<double>(std::max<int64_t>(extent, 1));
}

}  // namespace

double bytes_touched(const Fixture& fixture, std::span<const HostTensor* const> values) {
  const std::vector<TensorUse>& uses = fixture.uses();
  std::vector<double> shares(uses.size(), 1);
  for (size_t source = 0; source < uses.size(); ++source) {
    std::map<int64_t, double> by_extent;
    for (const auto& [tensor, extent] : uses[source].indexed) {
      if (!by_extent.contains(extent)) by_extent[extent] = coverage(*values[source], extent);
      shares[tensor] = std::min(shares[tensor], by_extent[extent]);
    }
  }
  double bytes = 0;
  for (size_t i = 0; i < uses.size(); ++i) {
    const TensorView& view = fixture.arguments()[i];
    const int passes = int{uses[i].is_loaded} + int{fixture.outputs()[i].has_value()};
    bytes += passes * shares[i] * std::min(value_bytes(view), spanned_bytes(view));
  }
  return bytes;
}

double matrix_flops_per_microsecond(const Target& target) {
  // TFLOP/s for each processor. The H100's is what cuBLAS reaches in a burst; the others are their
  // makers' figures for the A100, B200, MI210 and MI300X.
  static const std::map<std::string_view, double> peaks{{"sm_80", 312.0 / 108},
                                                        {"sm_90a", 797.0 / 132},
                                                        {"sm_100", 2250.0 / 148},
                                                        {"gfx90a", 181.0 / 104},
                                                        {"gfx942", 1307.0 / 304}};
  const auto found = peaks.find(target.name);
  return found == peaks.end() ? 0 : found->second * target.processors * 1e6;
}

}  // namespace isobit::tuner
