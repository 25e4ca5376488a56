#include "tuner/search/floor.h"

#include <algorithm>
#include <map>

#include "support/float16.h"

namespace isobit::tuner {
namespace {

struct Coverage {
  double named = 0;     // The share of the axis that the indices name.
  double in_range = 0;  // The share of the indices that name any of it.
};

Coverage coverage_of(const HostTensor& indices, int64_t extent) {
  const DType dtype = indices.view().dtype;
  std::vector<double> named;
  for (size_t at = 0; at < indices.bytes().size(); at += size_of(dtype)) {
    const double index = load_double(&indices.bytes()[at], dtype);
    if (index >= 0 && index < extent) named.push_back(index);
  }
  if (named.empty()) return {};
  std::ranges::sort(named);
  const auto distinct = std::ranges::unique(named).begin() - named.begin();
  return {static_cast<double>(distinct) / extent,
          static_cast<double>(named.size()) / indices.view().elements()};
}

struct Rating {
  std::string_view target;
  int processors;
  double teraflops;
};

// Dense bf16 peaks beside those of the targets' typical SKUs: an H20's and an H100 PCIe's.
constexpr Rating kRatings[] = {{"sm_90a", 78, 148}, {"sm_90a", 114, 756}};

// A rating can't be scaled by the processor count: an H20's each have a quarter of an H100's rate.
double rated_teraflops(const Target& target) {
  for (const Rating& rating : kRatings) {
    if (rating.target == target.name && rating.processors == target.processors) {
      return rating.teraflops;
    }
  }
  const bool is_typical = target.processors == find_target(target.name).processors;
  return is_typical ? target.matrix_teraflops * target.processors : 0;
}

}  // namespace

Demand demand_of(const Fixture& fixture, std::span<const HostTensor* const> values) {
  const std::vector<TensorUse>& uses = fixture.uses();
  std::vector<double> shares(uses.size(), 1);
  double in_range = 1;
  for (size_t source = 0; source < uses.size(); ++source) {
    std::map<int64_t, Coverage> by_extent;
    for (const auto& [tensor, extent] : uses[source].indexed) {
      if (!by_extent.contains(extent)) by_extent[extent] = coverage_of(*values[source], extent);
      // Of a table of indices, only the part that is itself looked up leads anywhere.
      shares[tensor] = std::min(shares[tensor], by_extent[extent].named * shares[source]);
      in_range = std::min(in_range, by_extent[extent].in_range);
    }
  }
  Demand demand{.matrix_flops = fixture.work().matrix_flops * in_range};
  for (size_t i = 0; i < uses.size(); ++i) {
    const TensorView& view = fixture.arguments()[i];
    const int passes = int{uses[i].is_loaded} + int{fixture.outputs()[i].has_value()};
    demand.bytes += passes * shares[i] * std::min(value_bytes(view), spanned_bytes(view));
  }
  return demand;
}

double floor_microseconds(Demand demand, const Target& target, double bytes_per_microsecond) {
  const double peak = rated_teraflops(target) * 1e6;
  return std::max(demand.bytes / bytes_per_microsecond, peak > 0 ? demand.matrix_flops / peak : 0);
}

}  // namespace isobit::tuner
