#include "codegen/plan/block_folds.h"

#include <algorithm>

#include "codegen/contraction.h"
#include "codegen/plan/index_form.h"
#include "codegen/plan/loops.h"
#include "codegen/plan/passes.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

using language::Node;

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

// The axis whose index is length * block + k, if no other index uses either variable.
std::optional<size_t> block_axis(const Program& program, NodeId operand, const Blocks& blocks) {
  const Node& node = program[operand];
  if (node.op != Op::Load && node.op != Op::Let) return std::nullopt;
  const auto moves = [&](NodeId index) {
    return program.depends_on(index, blocks.block) || program.depends_on(index, blocks.k);
  };
  if (std::ranges::count_if(node.operands, moves) != 1) return std::nullopt;
  const auto index = std::ranges::find_if(node.operands, moves);
  const IndexForm form = form_of(program, *index);
  if (form.constant != 0 || form.terms.size() != 2 ||
      coefficient_of(program, *index, blocks.block) != blocks.length ||
      coefficient_of(program, *index, blocks.k) != 1) {
    return std::nullopt;
  }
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

// What keeps a Fold from being one product, in the order in which it is checked. With Uncovered it
// still steps through its operands block by block.
enum class Flaw { NoDot, Condition, SeveralDots, Length, Computed, Indices, Uncovered, None };

struct Reading {
  Flaw flaw = Flaw::NoDot;
  NodeId dot = 0;
};

Reading read_fold(const Program& program, NodeId fold) {
  if (program[fold].op != Op::Fold) return {};
  std::vector<NodeId> dots = nodes_of(program, fold);
  std::erase_if(dots, [&](NodeId id) { return program[id].op != Op::Dot; });
  if (dots.empty() || reaches_chained_dot(program, fold)) return {};
  if (program.constant(program[fold].operands[0]) != 1) return {Flaw::Condition};
  if (dots.size() > 1) return {Flaw::SeveralDots};

  const NodeId dot = dots[0];
  const std::vector<NodeId>& operands = program[dot].operands;
  const Blocks blocks = blocks_of(program, fold, dot);
  if (blocks.count <= 0 || blocks.length <= 0 || blocks.length % kBlockUnit != 0) {
    return {Flaw::Length};
  }
  const auto is_computed = [&](NodeId operand) {
    const Op op = program[unmasked(program, operand)].op;
    return op != Op::Load && op != Op::Let;
  };
  if (std::ranges::any_of(operands, is_computed)) return {Flaw::Computed};
  std::vector<VarId> outer = program.free_variables(dot);
  std::erase(outer, blocks.block);
  const auto steps_by_block = [&](NodeId operand) {
    return block_axis(program, unmasked(program, operand), blocks).has_value();
  };
  if (outer != program.free_variables(fold) || !std::ranges::all_of(operands, steps_by_block)) {
    return {Flaw::Indices};
  }
  const auto size = covered_size(program, operands[0], blocks);
  return {size && size == covered_size(program, operands[1], blocks) ? Flaw::None : Flaw::Uncovered,
          dot};
}

std::string describe(Flaw flaw) {
  switch (flaw) {
    case Flaw::Condition:
      return "it has a `where`";
    case Flaw::SeveralDots:
      return "its term has several dots";
    case Flaw::Length:
      return fmt::format("its range must be static, and its dot's a multiple of {}", kBlockUnit);
    case Flaw::Computed:
      return "an operand is computed in the dot; name it in a `let`, which is then stored whole";
    case Flaw::Indices:
      return "both operands must use the two indices only as B*b + k, and the scales no index that "
             "the dot lacks";
    default:
      return "both operands must be read where they lie, on axes of one static size that the "
             "blocks "
             "just cover, with no `where` but one for that size";
  }
}

}  // namespace

NodeId unmasked(const Program& program, NodeId operand) {
  return is_masked(program, program[operand]) ? program[operand].operands[1] : operand;
}

std::optional<NodeId> block_dot(const Program& program, NodeId fold) {
  const Reading reading = read_fold(program, fold);
  return reading.flaw >= Flaw::Uncovered ? std::optional(reading.dot) : std::nullopt;
}

bool is_block_product(const Program& program, NodeId id) {
  return read_fold(program, id).flaw == Flaw::None;
}

void note_unfused_folds(const Program& program, Notes& notes) {
  for (const Store& store : program.stores) {
    for (const NodeId id : nodes_of(program, store)) {
      const Flaw flaw = read_fold(program, id).flaw;
      if (flaw == Flaw::NoDot || flaw == Flaw::None) continue;
      notes.push_back({program[id].span, "this fold isn't one matrix product: " + describe(flaw)});
    }
  }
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
