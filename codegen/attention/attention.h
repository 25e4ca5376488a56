// A Loop stage, read as a softmax of one product that weighs the terms of another:
//
//   y[token, head, column] = finish({
//     for segment {
//       for block {
//         best = max(member where seen: rank(score(dot(depth: query, key))))
//         mass = dot(member where seen from mass * kept: weight, 1)
//         part = dot(member where seen from part * kept: weight, value)
//         peak = raise(peak, best)
//       }
//       totals = merge(totals, peak, mass, part)
//     }
//   })
//
// Every formula in it is the kernel's own. A token and a head together are a row.
#pragma once

#include <vector>

#include "language/loops.h"

namespace isobit::codegen {

struct Attention {
  using NodeId = language::NodeId;
  using VarId = language::VarId;

  static constexpr int kBlockKeys = 64;

  // From the greatest of `firsts` to just before the least of `lasts`. They vary with the row
  // alone.
  struct Range {
    std::vector<NodeId> firsts;
    std::vector<NodeId> lasts;
  };

  // A load of a line of elements, which lie along one axis.
  struct Line {
    NodeId load = 0;
    int axis = 0;
    int width = 0;
  };

  DType dtype = DType::BF16;  // Of all the products' operands.
  VarId token = 0;
  VarId head = 0;
  VarId column = 0;
  VarId segment = 0;
  VarId block = 0;
  VarId member = 0;  // A key's place in its block.
  VarId depth = 0;

  // Rows read the same keys and values if their tokens agree in all of `sequence`, and their heads
  // lie in one aligned run of `sharing_heads`.
  std::vector<NodeId> sequence;
  int64_t sharing_heads = 1;

  int64_t segment_blocks = 1;
  Range segments;
  Range blocks;  // Of which each segment takes its own.
  Range keys;    // A row sees these, where all of `pattern` holds too.
  std::vector<NodeId> pattern;

  NodeId query = 0;
  Line key;
  Line value;
  NodeId product = 0;
  NodeId score = 0;  // All that `rank` and `weight` need of the product.
  NodeId rank = 0;
  NodeId best = 0;
  NodeId kept = 0;
  NodeId weight = 0;
  language::Carry peak;

  // What the inner loop ends with.
  NodeId last_peak = 0;
  NodeId last_mass = 0;
  NodeId last_part = 0;

  // A carry of the outer loop, and what it ends with.
  struct Total : language::Carry {
    NodeId result = 0;
  };
  std::vector<Total> row_totals;
  Total column_total;
};

}  // namespace isobit::codegen
