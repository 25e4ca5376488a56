// One launch of a Map stage: its stores, how each is tiled, and what the code takes.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "codegen/map/tiling.h"

namespace isobit::codegen::map {

// The stores of one launch. Unless they are fused, they may run at the same time.
struct Pass {
  std::vector<language::Store> stores;
  bool keeps_max = false;  // Of the values that meet at an element, atomically.
  // By the tensor of the store whose rows they share. See Nest.
  std::map<language::TensorId, language::Store> riders;
  std::optional<Fusion> fusion;

  int depth() const { return fusion ? fusion->depth() : 0; }
  Nest nest_of(const language::Program& program, const language::Store& store, const Target& target,
               const Knobs& knobs) const;
};

// The launches of a stage, in order. The knobs must be legal. It may add temporaries to `program`,
// which is a copy of the plan's.
std::vector<Pass> passes_of(language::Program& program, const Plan& plan, int stage,
                            const Knobs& knobs);

// Whether a block has room for the local tensors of its slices.
bool fits_in_block(const Fusion& fusion, const Target& target, const Knobs& knobs);

// A store and the run of blocks that does it. The runs follow each other in the grid. In a fused
// launch the tiling is that of one slice, whose threads play all the run's blocks in turn.
struct Part {
  language::Store store;
  Nest nest;
  Tiling tiling;
};

struct Launch {
  std::shared_ptr<const language::Program> program;
  std::vector<Layout> layouts;
  Target target;
  Knobs knobs;
  bool keeps_max = false;
  bool releases_first = false;  // As in Step.
  std::optional<Fusion> fusion;
  Slicing slicing;
  std::vector<Part> parts;
  std::vector<Argument> arguments;

  int threads() const { return target.is_gpu() ? knobs.threads : 1; }
  bool is_local(language::TensorId id) const { return fusion && fusion->locals.contains(id); }
};

}  // namespace isobit::codegen::map
