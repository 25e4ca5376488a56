// Consecutive Map stages in one launch.
//
// A slice is all the elements of the stages' stores that have the same leading indices, such as a
// token's. If no slice reads what another writes, some threads of one block can take a slice
// through all the stages, with a barrier between them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string_view>

#include "codegen/plan.h"

namespace isobit::codegen::map {

// For the local tensors of a block's slices: shared memory on a GPU, and the stack on the host.
inline constexpr int kMostLocalBytes = 32 << 10;

struct Fusion {
  // A temporary's place among a slice's bytes.
  struct Local {
    int start = 0;
    int bytes = 0;
  };

  // The extents of the leading indices. All the others are static.
  std::vector<language::NodeId> leading;
  std::vector<language::Store> stores;
  std::set<language::TensorId> after_barrier;  // The first store of each stage but the first.
  // The temporaries that no later stage reads.
  std::map<language::TensorId, Local> locals;
  int slice_bytes = 0;

  int depth() const { return static_cast<int>(leading.size()); }
};

// Of a stage and the `more` that follow it, with the smallest slices that they allow. If
// there is none, `obstacle` is told why.
std::optional<Fusion> find_fusion(const Plan& plan, int stage, int more,
                                  std::string_view* obstacle = nullptr);

}  // namespace isobit::codegen::map
