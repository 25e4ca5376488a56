// The passes of make_plan(), in the order in which they run. Each keeps the outputs' bits.
#pragma once

#include "codegen/notes.h"
#include "language/ir.h"
#include "support/target.h"

namespace isobit::codegen::plan {

// Replaces each `top` of many candidates with stores that narrow them down.
void hold_tournaments(language::Program& program, Notes& notes);

// Gives index arithmetic one spelling for each of its forms (index_form.h), so that equal indices
// are one node: (b << 7) + k and k + b*128 both become 128*b + k. Shifts to the right and masks
// become divisions and remainders. All nodes get new numbers.
void spell_indices_alike(language::Program& program);

// Inlines each let, or stores it if a Dot needs that or its work would be done many times.
void resolve_lets(language::Program& program, Notes& notes);

// Turns a `where` that keeps the last block of a Fold's Dot inside its axis into checked loads,
// and a Fold of no terms into zero.
void unmask_block_dots(language::Program& program);

// Says of each Fold of Dots that can't be one product why not.
void note_unfused_folds(const language::Program& program, Notes& notes);

// Moves unnamed values into temporaries, until each store fits a Stage and recomputes no reduction.
void split_stores(language::Program& program, MatrixUnit unit, Notes& notes);

// Gives an inout's new values a temporary if they read any element of an inout but their own. Its
// store then only copies them, and can wait until all that reads the old values has run.
void stage_updates(language::Program& program);

// Limits each temporary's store to the elements that are read. The stores must be in running order.
void restrict_temporaries(language::Program& program);

// Replaces each Exp2 outside a matrix unit's stages with plain arithmetic.
void spell_out_exp2(language::Program& program);

// The checker proved each access only under the conditions around it, and a temporary or a Dot
// stage may run where they don't hold. This marks those of their indices as `checked` that aren't
// plainly in range.
void check_moved_loads(language::Program& program);

}  // namespace isobit::codegen::plan
