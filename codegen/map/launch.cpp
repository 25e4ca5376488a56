#include "codegen/map/launch.h"

#include "codegen/map/scatter.h"

namespace isobit::codegen::map {

Nest Pass::nest_of(const language::Program& program, const language::Store& store,
                   const Target& target, const Knobs& knobs) const {
  const auto rider = riders.find(store.tensor);
  return make_nest(program, store,
                   rider == riders.end() ? std::nullopt : std::optional(rider->second), target,
                   knobs, depth());
}

std::vector<Pass> passes_of(language::Program& program, const Plan& plan, int stage,
                            const Knobs& knobs) {
  if (knobs.fuse == 0)
    return settle_scatters(program, plan.stages[stage].stores, knobs.winner_table != 0);
  const Fusion fusion = find_fusion(plan, stage, knobs.fuse).value();
  return {{.stores = fusion.stores, .fusion = fusion}};
}

bool fits_in_block(const Fusion& fusion, const Target& target, const Knobs& knobs) {
  return !target.is_gpu() || knobs.threads / knobs.group * fusion.slice_bytes <= kMostLocalBytes;
}

}  // namespace isobit::codegen::map
