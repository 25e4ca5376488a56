// What all main loops share: cutting a product into tiles, and bringing a group's rows together.
// The device's side of it is templates/device/walks.
#pragma once

#include "codegen/dot/template_step.h"

namespace isobit::codegen::dot {

struct Tiling {
  int rows = 0;
  int row_unit = 1;    // A group's rows are shared among its tiles in multiples of this.
  int apart_rows = 0;  // Of a group, at most, for the blocks of a cluster to take columns apart.
  int columns = 0;
  int depth = 0;      // Elements of k in one step.
  bool scan = false;  // Blocks find their own rows, with no sort before.
};

// Prints the product and its tiling into `product` and `launch`, and chooses the walk. Appends the
// sort's steps, unless the tiling needs none or an earlier stage has sorted the same rows.
void prepare_tiles(const Gemm& gemm, const Tiling& tiling, ProductSource& product,
                   TemplateLaunch& launch, Executable& executable);

// For the loops that give each tile a team of waves: its shape, and the carry.
void prepare_patches(const Gemm& gemm, int team_threads, int row_waves, TemplateLaunch& launch);

// An extent that is at least the number of tiles, whatever the rows' groups, and 0 with no output.
NodeId most_tiles(const Gemm& gemm, const Tiling& tiling, language::Program& program);

}  // namespace isobit::codegen::dot
