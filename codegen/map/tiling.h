// How a store's elements, and the terms of its reductions, are dealt out to threads.
//
// The store's last variable is the column, and the others make a row. A row is cut into chunks.
// One chunk of one row is an item, and is the work of one group of threads.
#pragma once

#include <span>

#include "codegen/codegen.h"
#include "codegen/map/fusion.h"
#include "codegen/map/knobs.h"
#include "codegen/map/nest.h"

namespace isobit::codegen::map {

// Terms that a Sum adds as a tree of neighbours before anything else.
inline constexpr int kSumGroup = 8;
// Bytes in one access on a GPU.
inline constexpr int kWidestAccess = 16;

struct Tiling {
  int width = 1;   // Columns in a vector.
  int group = 1;   // Threads that share an item. Neighbours take neighbouring vectors.
  int unroll = 1;  // Vectors that a thread takes in one step.
  int batch = 1;   // Items in a block: side by side on a GPU, and in turn on the host.
  // If not 0, this many columns at the two ends of a row are taken one by one. The vectors between
  // them start where the stored tensor is aligned, and keep a vector's distance from both ends.
  int fringe = 0;
  // Extents.
  language::NodeId columns = 0;  // Those that vectors cover.
  language::NodeId row_steps = 0;
  language::NodeId steps = 0;   // In a chunk.
  language::NodeId chunks = 0;  // In a row.
  language::NodeId items = 0;
  language::NodeId blocks = 0;
};

// How a fused launch deals out its slices.
struct Slicing {
  int batch = 1;  // Slices in a block: side by side on a GPU, and in turn on the host.
  // Extents.
  language::NodeId slices = 0;
  language::NodeId blocks = 0;
};

// A reduction's terms are taken a leaf at a time.
struct LeafShape {
  // A leaf is a vector of terms for each of the threads. Otherwise it is one term, and the lanes
  // stay those of the scope outside.
  bool is_vector = false;
  int width = 1;
  int threads = 1;
  int unroll = 1;  // Leaves in flight, a power of two.

  int terms() const { return is_vector ? width * threads : 1; }
};

// The nest that suits the target. On a GPU, an element with a long reduction of its own is a row.
// None of the first `depth` variables is the column.
Nest make_nest(const language::Program& program, const language::Store& store,
               const std::optional<language::Store>& rider, const Target& target,
               const Knobs& knobs, int depth);

// Whether `knobs.spread` would make a row of each element.
bool can_spread(const Nest& nest);

// Whether a row has several short reductions over what earlier stages stored, as the passes of a
// `top` are. One wave keeps their terms in registers, where several would load them again after
// each barrier.
bool has_short_passes(const Nest& nest, const Target& target);

// Adds the tiling's extents to the program. Under `knobs.fuse` it is that of one slice, which the
// first `depth` variables pick.
Tiling make_tiling(language::Program& program, const language::Store& store, const Nest& nest,
                   Layout stored, const Target& target, const Knobs& knobs, int depth);

// The tilings are those of the fusion's stores.
Slicing make_slicing(language::Program& program, const Fusion& fusion,
                     std::span<const Tiling> tilings, const Target& target, const Knobs& knobs);

// For a reduction that `threads` threads reach together, with `outer_width` lanes each.
LeafShape leaf_shape(const Nest& nest, int scope, language::Op op, int outer_width, int threads,
                     const Target& target);

}  // namespace isobit::codegen::map
