#include <bit>

#include "codegen/plan/graph.h"
#include "codegen/plan/passes.h"

namespace isobit::codegen::plan {
namespace {

// No power on the grid is within 22 ulps of a tie between two bf16s, and this is good to 2.
NodeId exp2_by_series(Program& program, NodeId x) {
  const auto apply = [&](Op op, auto... operands) { return program.apply(op, {operands...}); };
  const auto real = [&](float value) {
    return program.add({Op::Const, {language::Type::Float}, std::bit_cast<uint32_t>(value)});
  };
  const NodeId clamped = apply(Op::Min, apply(Op::Max, x, real(-127)), real(128));
  // Floats near 1.5 * 2^13 are multiples of 2^-10, and those near 1.5 * 2^23 are whole.
  const NodeId on_grid = apply(Op::Sub, apply(Op::Add, clamped, real(0x1.8p13F)), real(0x1.8p13F));
  const NodeId shift = real(0x1.8p23F + 254);
  const NodeId whole = apply(Op::Add, on_grid, shift);
  const NodeId fraction = apply(Op::Sub, on_grid, apply(Op::Sub, whole, shift));

  NodeId power = real(1.5252734e-5F);
  for (const float term : {1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 0.24022651F,
                           0.69314718F, 1.0F}) {
    power = apply(Op::Fma, power, fraction, real(term));
  }
  // 2^128 is no float, but two halves of it are.
  const NodeId bits = apply(Op::Bits, whole);
  const NodeId half =
      apply(Op::And, apply(Op::Shl, bits, program.integer(22)), program.integer(0x7f800000));
  const NodeId rest = apply(Op::Sub, apply(Op::Shl, bits, program.integer(23)), half);
  power =
      apply(Op::Mul, apply(Op::Mul, power, apply(Op::FromBits, half)), apply(Op::FromBits, rest));
  power = apply(Op::Select, apply(Op::Less, on_grid, real(-126)), real(0), power);
  return program.add({Op::Narrow, {language::Type::Element, DType::BF16}, 0, {power}});
}

}  // namespace

void spell_out_exp2(Program& program) {
  for (Store& store : program.stores) {
    if (has_dot(program, store)) continue;
    store = rewrite(program, store, [&](NodeId, NodeId id) {
      return program[id].op == Op::Exp2 ? exp2_by_series(program, program[id].operands[0]) : id;
    });
  }
}

}  // namespace isobit::codegen::plan
