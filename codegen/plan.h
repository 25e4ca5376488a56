// Cuts a program into stages that run one after another, and decides which values are stored
// between them. The plan depends on the matrix unit alone, never on a schedule.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codegen/notes.h"
#include "language/ir.h"
#include "support/target.h"

namespace isobit::codegen {

struct Attention;
struct Contraction;

struct Stage {
  enum Kind {
    // Stores with no Dot, which don't read each other's tensors. They share one launch.
    Map,
    // One store that is no scatter, with one or two products in its value and no other reduction.
    // A product is a Dot, or a Fold of one Dot over blocks (plan/block_folds.h). Each depends on
    // all the store's variables. Rows that its condition excludes are not written. Only in a
    // temporary's store may that condition vary along a row, and the elements that it excludes
    // there may be written too.
    Dot,
    // One store that has a Dot inside a Loop, or one that goes on from a value.
    Loop,
  } kind = Map;
  std::vector<language::Store> stores;

  // Of a Dot stage and of a Loop stage. One that no matrix unit can run has a refusal instead,
  // which is an error only once code is asked for.
  std::shared_ptr<const Contraction> contraction;
  std::shared_ptr<const Attention> attention;
  struct {
    language::Span span;
    std::string cause;
    std::string remedy;
  } refusal;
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
