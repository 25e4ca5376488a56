// A Dot stage, read as a grouped matrix product:
//
//   output[row, column] = finish(sum over k of input[row, k] * weights[group(row), column, k])
//
// One of the store's variables is the column, and the others together are the row. The planner
// makes one for each Dot stage (plan/recogniser.h), and it is all that a route knows of the stage.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "language/ir.h"

namespace isobit::codegen {

// A fold's blocks are multiples of this many terms, which is a whole number of every main loop's
// steps along k. Fused quantisers and shared scales span as many columns.
inline constexpr int kBlockUnit = 128;

// The most groups that the sort keeps counts for.
inline constexpr int kMaxGroups = 4095;

// A Load that steps evenly along one axis as k goes on, or weights that are a formula of codes.
struct Operand {
  language::NodeId load = 0;
  language::TensorId tensor = 0;
  language::VarId k = 0;
  std::optional<language::VarId> block;  // Under a fold. The two then walk the whole of the axis.
  int k_axis = 0;
  int64_t k_step = 1;
  std::optional<int64_t> k_start;  // Where the walk starts, if that is a constant.
  // With it, `load` is one of its Loads, which shows how rows choose their weights. The members
  // that describe the walk then mean nothing.
  std::optional<language::NodeId> formula;

  language::NodeId value() const { return formula.value_or(load); }
};

// How a row chooses its weights.
struct Grouping {
  std::vector<int> axes;                     // The weights' axes that depend on the row.
  int count = 1;                             // The product of their sizes.
  std::vector<language::NodeId> conditions;  // Rows where one of these fails are left out.

  bool is_dense() const { return axes.empty() && conditions.empty(); }
  // Rows whose group is out of range multiply by zeros, in a bucket after the last group's.
  int buckets() const { return axes.empty() ? 1 : count + 1; }
};

// The next stage only adds up short runs of rows, as an MoE layer adds a token's slots.
struct Combine {
  language::Store store;
  int run = 0;                          // Rows that meet in one of its rows.
  std::vector<language::NodeId> loads;  // Where it reads the product's results.
};

// The next stage only quantises the results: it has a scale for each kBlockUnit columns of a row,
// from a maximum over them, and a byte for each result.
struct Quantizer {
  // One of that stage's stores. Its value is arithmetic on `peak`, and a code's on `own` too.
  struct Part {
    language::Store store;
    language::NodeId peak = 0;    // A MaxOf over the run of columns.
    language::NodeId member = 0;  // The Load in its term, which is arithmetic on that alone.
    std::optional<language::NodeId> own;
  };
  Part scales;
  Part codes;
};

// What a launch can do with its results besides storing them, which saves the next stage's launch.
struct Sinks {
  std::optional<Combine> combine;
  std::optional<Quantizer> quantizer;
  // If the next stage is a Map that reads the results, and is neither of those: why it isn't.
  std::string obstacle;
};

struct Contraction {
  std::vector<language::VarId> row_variables;
  language::VarId column = 0;
  language::NodeId columns = 0;  // An extent.
  language::NodeId depth = 0;    // An extent. Under a fold it is static, and counts all the terms.
  DType dtype = DType::BF16;

  // One dot, or two that share their input and take columns of one matrix.
  std::vector<language::NodeId> dots;
  std::vector<language::NodeId> products;  // Each dot, or the fold around it.
  Operand input;
  std::vector<Operand> weights;  // One for each dot.

  Grouping grouping;
  // The carry: under a fold, totals pass from one block of this many terms to the next, and the
  // last block may be short. It is 0 for plain dots.
  int block_length = 0;
  Sinks sinks;

  int dot_count() const { return static_cast<int>(dots.size()); }
  bool folds() const { return block_length > 0; }
  bool computes_weights() const { return weights.front().formula.has_value(); }
  int element_bytes() const { return size_of(dtype); }
};

}  // namespace isobit::codegen
