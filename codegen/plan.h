// Cuts a program into stages that run one after another, and decides which values are stored
// between them. The plan depends on the matrix unit alone, never on a schedule.
#pragma once

#include <vector>

#include "codegen/notes.h"
#include "language/ir.h"
#include "support/target.h"

namespace isobit::codegen {

struct Stage {
  enum Kind {
    // Stores with no Dot, which don't read each other's tensors. They share one launch.
    Map,
    // One store that is no scatter, with one or two products in its value and no other reduction.
    // A product is a Dot, or a Fold of one Dot over blocks. Both operands of a Dot are Loads of
    // 8-bit or 16-bit floats. Two products are of one kind, have the same extents, and share an
    // operand but for their own variables; their other operands are columns of one matrix. Each Dot
    // depends on all the store's variables. Only a temporary's store has a condition, so the
    // elements that it excludes may be written too.
    //
    // Such a Fold, of b, has no condition. The extent B of its Dot, of k, is a multiple of 128.
    // Each Load has the index B * b + k on an axis of one static size, which the blocks just cover,
    // and uses b nowhere else. The rest of the Fold's terms is any scalar expression.
    Dot,
  } kind = Map;
  std::vector<language::Store> stores;
};

struct Plan {
  // No stage reaches a Let: each is inlined, or has become a Temporary tensor and a store.
  // `program.stores` lists the stages' stores in order, so that the reference can run it.
  //
  // A temporary's store has the let's parameters as its variables, and its condition says where the
  // value is needed: the `if`s and `where`s around all its uses, as far as they depend on those
  // variables alone. The other elements are never written or read. As that condition may be
  // weaker than the text's, a load in a temporary's store or in a Dot stage is `checked` on every
  // axis that isn't plainly in range, whether or not its index is loaded data.
  language::Program program;
  std::vector<Stage> stages;
  Notes notes;
};

// Under the portable unit, and for f32 operands, each Dot becomes a Sum of products.
Plan make_plan(language::Program program, MatrixUnit unit);

}  // namespace isobit::codegen
