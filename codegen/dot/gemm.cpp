#include "codegen/dot/gemm.h"

#include <algorithm>

#include "codegen/refusal.h"

namespace isobit::codegen::dot {
namespace {

using language::Op;
using language::Program;

}  // namespace

Gemm::Gemm(const Problem& problem, int stage)
    : Contraction(form_of_stage(problem.plan, stage, &Stage::contraction)),
      problem(problem),
      program(problem.plan.program),
      store(problem.plan.stages[stage].stores.front()),
      stage(stage),
      streams(*this) {
  // A stream that has two dots' lines in turn needs the dot with the even ones first.
  if (computes_weights() && streams.all.empty()) {
    std::ranges::reverse(dots);
    std::ranges::reverse(products);
    std::ranges::reverse(weights);
    streams = Streams(*this);
  }
}

bool Gemm::has_aligned_rows(TensorId tensor) const {
  return problem.layouts[tensor].unit_stride && problem.layouts[tensor].alignment == 16;
}

bool Gemm::is_aligned(const Operand& operand) const {
  return !operand.formula &&
         operand.k_axis + 1 == std::ssize(program.tensors[operand.tensor].shape) &&
         has_aligned_rows(operand.tensor) && operand.k_step == 1 &&
         operand.k_start.value_or(1) % (16 / element_bytes()) == 0;
}

bool Gemm::output_is_aligned() const {
  return size_of(program.tensors[store.tensor].dtype) == 2 && column == store.variables.back() &&
         has_aligned_rows(store.tensor) && program.constant(columns).value_or(1) % 8 == 0;
}

bool Gemm::can_quantize() const {
  return sinks.quantizer && !computes_weights() && output_is_aligned() &&
         has_aligned_rows(sinks.quantizer->codes.store.tensor);
}

int64_t Gemm::rows(std::span<const int64_t> dyn) const {
  int64_t count = 1;
  for (const VarId v : row_variables) count *= program.evaluate(*program.variables[v].extent, dyn);
  return count;
}

NodeId Gemm::rows(Program& copy) const {
  NodeId count = copy.integer(1);
  for (const VarId v : row_variables) {
    count = copy.apply(Op::Mul, {count, *program.variables[v].extent});
  }
  return count;
}

}  // namespace isobit::codegen::dot
