// How computed weights get their codes and scales. A stream is a tensor that the formula reads in
// step with k. For each step, a feed copies a window of each of its lines to shared memory. Any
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
  // For each dot, the Load or Decoded that reads it, and that one's indices but for the last.
  std::vector<NodeId> readers;
  std::vector<std::vector<NodeId>> lines;

  int window_bytes(int depth) const;
  // From one line's window to the next, such that eight of them lie in different banks.
  int window_pitch(int depth) const;
};

class Streams {
 public:
  Streams() = default;
  // There are none for weights that aren't computed, or on a GPU with no asynchronous copies.
  explicit Streams(const Gemm& gemm);

  std::vector<Stream> all;
  // The part of feeds/decoders.cuh that reads the first stream, or the first two.
  std::optional<std::string_view> decoder;

  // Of shared memory, for one line of weights and one step.
  int line_bytes(int depth) const;
  void describe(const Gemm& gemm, int depth, TemplateLaunch& launch) const;
};

// The d of an index that is k / d.
std::optional<int64_t> divisor_of(const language::Program& program, NodeId index, VarId k);

}  // namespace isobit::codegen::dot
