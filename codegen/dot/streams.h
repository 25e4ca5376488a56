// How computed weights get their codes and scales. A stream is a tensor that the formula reads in
// step with k. For each step, a feed copies a window of it to shared memory. Any
// other load of the formula goes to global memory, which is right but slow.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "language/ir.h"

namespace isobit::codegen::dot {

using language::NodeId;
using language::TensorId;
using language::VarId;

struct Gemm;
struct TemplateLaunch;

struct Stream {
  TensorId tensor = 0;
  int run = 1;  // Each `run` elements of k have `bytes` of a line.
  int bytes = 1;
  // Whether the tensor's last axis counts the lines and the one before it the runs, and not the
  // reverse. A step is then a few long stretches of memory, which is much faster to copy.
  bool is_across = false;
  bool alternates = false;  // It lies across, and has the two dots' lines in turn.
  int alignment = 1;        // Of a window's rows, if a tile's columns start at a multiple of 16.
  // For each dot, the Load or Decoded that reads it, and that one's indices but for the one of k.
  std::vector<NodeId> readers;
  std::vector<std::vector<NodeId>> lines;
};

class Streams {
 public:
  Streams() = default;
  // There are none for weights that aren't computed, or on a GPU with no asynchronous copies.
  explicit Streams(const Gemm& gemm);

  std::vector<Stream> all;
  // The part of feeds/decoders.cuh that reads the first stream, or the first two.
  std::optional<std::string_view> decoder;

  // Whether the copy engine can bring the first stream.
  bool has_bulk_codes() const;
  // Of shared memory, for one step of so many columns of each dot.
  int step_bytes(int depth, int columns) const;
  void describe(const Gemm& gemm, int depth, int columns, TemplateLaunch& launch) const;
};

// The d of an index that is k / d.
std::optional<int64_t> divisor_of(const language::Program& program, NodeId index, VarId k);

}  // namespace isobit::codegen::dot
