#include "codegen/plan/products.h"

#include <algorithm>

#include "codegen/plan/passes.h"
#include "support/arithmetic.h"

namespace isobit::codegen::plan {
namespace {

using language::Node;

// A block is a whole number of every matrix unit's tiles along k.
constexpr int64_t kBlockMultiple = 128;

// A Fold's variable, and that of its Dot.
struct Blocks {
  VarId block = 0;
  VarId k = 0;
  int64_t count = 0;
  int64_t length = 0;
};

Blocks blocks_of(const Program& program, NodeId fold, NodeId dot) {
  const auto block = static_cast<VarId>(program[fold].value);
  const auto k = static_cast<VarId>(program[dot].value);
  const auto extent = [&](VarId variable) {
    return program.constant(*program.variables[variable].extent).value_or(0);
  };
  return {block, k, extent(block), extent(k)};
}

// Whether the node applies `op` to two operands that pass the tests, in either order.
template <typename First, typename Second>
bool combines(const Program& program, NodeId id, Op op, const First& first, const Second& second) {
  const std::vector<NodeId>& operands = program[id].operands;
  return program[id].op == op && ((first(operands[0]) && second(operands[1])) ||
                                  (first(operands[1]) && second(operands[0])));
}

// The axis whose index is length * block + k, if no other index uses either variable.
std::optional<size_t> block_axis(const Program& program, NodeId operand, const Blocks& blocks) {
  const Node& node = program[operand];
  if (node.op != Op::Load && node.op != Op::Let) return std::nullopt;
  const auto moves = [&](NodeId index) {
    return program.depends_on(index, blocks.block) || program.depends_on(index, blocks.k);
  };
  if (std::ranges::count_if(node.operands, moves) != 1) return std::nullopt;
  const auto is = [&](VarId variable) {
    return [&, variable](NodeId id) { return program.is_variable(id, variable); };
  };
  const auto is_length = [&](NodeId id) { return program.constant(id) == blocks.length; };
  const auto is_start = [&](NodeId id) {
    return combines(program, id, Op::Mul, is_length, is(blocks.block));
  };
  const auto index = std::ranges::find_if(node.operands, moves);
  if (!combines(program, *index, Op::Add, is_start, is(blocks.k))) return std::nullopt;
  return index - node.operands.begin();
}

// The size of the axis that a Load runs along, if the blocks just cover it.
std::optional<int64_t> covered_size(const Program& program, NodeId load, const Blocks& blocks) {
  if (program[load].op != Op::Load) return std::nullopt;
  const size_t axis = block_axis(program, load, blocks).value();
  const auto size = program.constant(program.tensors[program[load].value].shape[axis]);
  return size && ceil_div(*size, blocks.length) == blocks.count ? size : std::nullopt;
}

bool is_empty_fold(const Program& program, NodeId id) {
  const Node& node = program[id];
  return node.op == Op::Fold && program.constant(*program.variables[node.value].extent) == 0;
}

// Past the end of its axis a checked load gives zero, as the `where` did.
NodeId without_end_mask(Program& program, NodeId operand, const Blocks& blocks) {
  const NodeId load = unmasked(program, operand);
  const auto size = covered_size(program, load, blocks);
  if (load == operand || !size) return operand;
  const size_t axis = block_axis(program, load, blocks).value();
  const Node& test = program[program[operand].operands[0]];
  if (test.op != Op::Less || test.operands[0] != program[load].operands[axis] ||
      program.constant(test.operands[1]) != size) {
    return operand;
  }
  Node checked = program[load];
  if (*size % blocks.length != 0) checked.checked |= 1 << axis;
  return program.add(std::move(checked));
}

}  // namespace

NodeId unmasked(const Program& program, NodeId operand) {
  return is_masked(program, program[operand]) ? program[operand].operands[1] : operand;
}

std::optional<NodeId> block_dot(const Program& program, NodeId fold) {
  const Node& node = program[fold];
  if (node.op != Op::Fold || program.constant(node.operands[0]) != 1) return std::nullopt;
  std::vector<NodeId> dots = nodes_of(program, fold);
  std::erase_if(dots, [&](NodeId id) { return program[id].op != Op::Dot; });
  if (dots.size() != 1) return std::nullopt;

  const Blocks blocks = blocks_of(program, fold, dots[0]);
  std::vector<VarId> outer = program.free_variables(dots[0]);
  std::erase(outer, blocks.block);
  const bool fits = blocks.count > 0 && blocks.length > 0 && blocks.length % kBlockMultiple == 0 &&
                    outer == program.free_variables(fold) &&
                    std::ranges::all_of(program[dots[0]].operands, [&](NodeId operand) {
                      return block_axis(program, unmasked(program, operand), blocks).has_value();
                    });
  return fits ? std::optional(dots[0]) : std::nullopt;
}

bool is_block_product(const Program& program, NodeId id) {
  const std::optional<NodeId> dot = block_dot(program, id);
  if (!dot) return false;
  const Blocks blocks = blocks_of(program, id, *dot);
  const auto size = covered_size(program, program[*dot].operands[0], blocks);
  return size && size == covered_size(program, program[*dot].operands[1], blocks);
}

void unmask_block_dots(Program& program) {
  for (Store& store : program.stores) {
    std::map<NodeId, Blocks> block_dots;
    for (const NodeId id : nodes_of(program, store)) {
      if (const auto dot = block_dot(program, id)) block_dots[*dot] = blocks_of(program, id, *dot);
    }
    store = rewrite(program, store, [&](NodeId old, NodeId id) {
      if (is_empty_fold(program, id))
        return program.add({.op = Op::Const, .type = program[id].type});
      const auto found = block_dots.find(old);
      if (found == block_dots.end()) return id;
      Node dot = program[id];
      for (NodeId& operand : dot.operands) {
        operand = without_end_mask(program, operand, found->second);
      }
      return program.add(std::move(dot));
    });
  }
}

}  // namespace isobit::codegen::plan
