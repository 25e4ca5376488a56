// A Contraction in its Problem: what follows from the arguments' layouts and the dyn sizes too.
#pragma once

#include <span>

#include "codegen/codegen.h"
#include "codegen/contraction.h"
#include "codegen/dot/streams.h"

namespace isobit::codegen::dot {

struct Gemm : Contraction {
  // Throws a compile error with the remedy if the stage has no Contraction. It refers to `problem`.
  Gemm(const Problem& problem, int stage);

  const Problem& problem;
  const language::Program& program;
  const language::Store& store;
  int stage;
  Streams streams;

  // Whether its elements along k are neighbours, from a multiple of 16 bytes.
  bool is_aligned(const Operand& operand) const;
  bool input_is_aligned() const { return is_aligned(input); }
  bool weights_are_aligned() const {
    return is_aligned(weights.front()) && is_aligned(weights.back());
  }
  // Whether eight neighbouring columns of the output are an aligned piece of 16 bytes.
  bool output_is_aligned() const;
  // Whether the sinks have a quantiser, and its results and codes move in aligned pieces.
  bool can_quantize() const;

  int64_t rows(std::span<const int64_t> dyn) const;
  // Adds the extent of the rows to a copy of the program.
  NodeId rows(language::Program& copy) const;

 private:
  bool has_aligned_rows(TensorId tensor) const;
};

}  // namespace isobit::codegen::dot
