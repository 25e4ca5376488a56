// The knobs of templates/device/loops/wgmma.cuh, which of their values are legal, and which are
// worth trying.
#pragma once

#include <vector>

#include "codegen/dot/traffic.h"
#include "codegen/knobs.h"

namespace isobit::codegen::dot::wgmma {

struct Knobs {
  int rows = 128;     // Of a tile, at most.
  int consumers = 2;  // Warpgroups that multiply.
  int slices = 1;     // Of 64 columns, for each consumer.
  int depth = 64;     // Elements of k in one step.
  int blocks = 1;     // On each processor.
  int spool = 0;      // Rows of results, at least, that can wait for another wave to store them.
  int quantize = 0;   // The epilogue does the next stage too.
  int batch = 1;      // What a part gets at once: steps of a fold, or instructions of a formula.
  int unit = 16;      // A tile's rows are rounded up to a multiple of this.
  int scan = 0;       // Blocks find their own rows, with no sort before.
  int cluster = 1;    // Blocks that share their weights.
  int claim = 0;      // Blocks claim tiles as they go, rather than take every nth.
  int span = 1;       // Strips of columns in a tile, which share its ticket.
  int evict = 0;      // Weights are the first to leave L2.
  int flip = 0;       // Rows take the instruction's fixed side, and a slice is 128 columns of all.
  int box = 0;        // The copy engine brings the rows too.
  int turns = 0;      // Two consumers take whole strips in turn.

  int threads() const { return (consumers + 1) * 128; }
  int strip() const { return slices * (flip ? 128 : turns ? 64 : consumers * 64); }
  int row_unit() const { return flip ? 64 : unit; }
  // Small tiles only stream their weights, which is faster if the blocks always share them.
  int apart_rows() const { return cluster > 1 && rows >= 96 ? rows : 0; }
};

const KnobTable<Knobs>& knob_table();

bool can_copy_asynchronously(const Gemm& gemm);

// What a product asks of every schedule.
struct Needs {
  explicit Needs(const Gemm& gemm);

  const Gemm& gemm;
  bool plain_loads;  // No asynchronous copy can read its operands.
  bool can_box = false;
  int row_bytes;
  // Of a fold.
  int64_t blocks = 0;
  int leg_steps = 0;
  int row_scale_bytes = 0;
  int column_scale_bytes = 0;
  int scale_columns = 1;
};

// How a block divides its share of a processor's shared memory and registers.
struct Budget {
  Budget(const Needs& needs, const Knobs& knobs);

  int tickets;
  int legs = 1;
  int buffers = 0;
  int spool_rows = 0;
  int shared_bytes = 0;

  int parts_in_flight = 1;  // Of a fold.
  int held_chunks = 1;      // Of 16 rows, whose scales stay in registers.
  int producer_registers = 0;
  int consumer_registers = 0;  // 0 where all warpgroups keep an even share.
  bool fits = false;

 private:
  bool divide_memory(const Needs& needs, const Knobs& knobs);
  bool divide_registers(const Needs& needs, const Knobs& knobs);
};

bool is_legal_depth(const Gemm& gemm, int depth);
bool is_legal(const Needs& needs, const Knobs& knobs);

// The cheapest schedules of each kind, by a model of their time.
std::vector<Candidate> promising(const Needs& needs, const Traffic& traffic, Shortlist shortlist);

}  // namespace isobit::codegen::dot::wgmma
