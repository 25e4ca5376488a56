// The carry of a patch whose sums run along all of k: nothing passes from block to block.
#pragma once

#include "loops/patch.cuh"

template <typename Config>
class PatchDot {
  using Own = Patch<Config>;
  using Sums = typename Own::Sums;

 public:
  static constexpr int kRun = Config::kDepth;

  template <typename MemberOf>
  DEVICE PatchDot(const ProductOf<Config>&, const Tile&, MemberOf) {}

  DEVICE void after_run(int /*k*/, Sums&) {}

  DEVICE const Sums& results(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < Own::kSlices * Own::kBands; ++i) {
#pragma unroll
      for (float& sum : sums[i / Own::kBands][i % Own::kBands]) sum = Config::Atom::whole(sum);
    }
    return sums;
  }
};
