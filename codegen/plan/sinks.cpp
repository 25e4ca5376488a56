#include "codegen/plan/sinks.h"

#include <algorithm>

#include "isobit/tensor.h"
#include "support/error.h"

namespace isobit::codegen::plan {
namespace {

using language::Node;
using language::NodeId;
using language::Op;
using language::Program;
using language::Store;

constexpr int kLongestRun = 16;

// Whether `indices` are variables with the extents of `shape`: the store's own, in order, but for a
// reduction's on `run_axis`.
bool walks(const Program& program, const Store& store, std::span<const NodeId> indices,
           std::span<const NodeId> shape, size_t run_axis) {
  auto own = store.variables.begin();
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const Node& index = program[indices[axis]];
    if (index.op != Op::Var || program.variables[index.value].extent != shape[axis]) return false;
    if (axis != run_axis && index.value != *own++) return false;
  }
  return true;
}

bool can_unroll(const Program& program, const Store& store) {
  return std::ranges::all_of(language::reachable(program, {&store.value, 1}), [&](NodeId id) {
    const Node& node = program[id];
    if (!is_reduction(node.op)) return true;
    const auto length = program.constant(*program.variables[node.value].extent);
    const auto is_nested = [&](NodeId part) { return is_reduction(program[part].op); };
    return (node.op == Op::Sum || node.op == Op::Fold) && node.type.kind == language::Type::Float &&
           length && *length <= kLongestRun &&
           std::ranges::none_of(language::reachable(program, node.operands), is_nested);
  });
}

// Whether the results may stay out of memory, and the product reads nothing that `next` writes
// while other blocks still work.
bool is_sole_reader(const Program& program, const Store& product, const Stage& next) {
  return program.tensors[product.tensor].role == Role::Temporary &&
         std::ranges::all_of(program.stores, [&](const Store& store) {
           const bool is_next = std::ranges::count(next.stores, store.tensor, &Store::tensor) > 0;
           return (is_next ? loads_of(program, product, store.tensor)
                           : loads_of(program, store, product.tensor))
               .empty();
         });
}

std::optional<Combine> find_combine(const Program& program, const Store& product,
                                    const Store& store) {
  const language::Tensor& results = program.tensors[product.tensor];
  if (store.variables.empty() || store.variables.size() + 1 != results.shape.size() ||
      store.indices.size() != store.variables.size() || program.constant(store.condition) != 1 ||
      !walks(program, store, store.indices, program.tensors[store.tensor].shape, kMaxRank) ||
      !can_unroll(program, store)) {
    return std::nullopt;
  }

  const size_t run_axis = results.shape.size() - 2;
  const int64_t run = program.constant(results.shape[run_axis]).value_or(0);
  const std::vector<NodeId> loads = loads_of(program, store, product.tensor);
  const auto stays_in_run = [&](NodeId load) {
    return walks(program, store, program[load].operands, results.shape, run_axis);
  };
  if (run < 1 || run > kLongestRun || loads.empty() || !std::ranges::all_of(loads, stays_in_run)) {
    return std::nullopt;
  }
  return Combine{store, static_cast<int>(run), loads};
}

}  // namespace

Sinks find_sinks(const Plan& plan, int stage, const Contraction& contraction) {
  if (stage + 1 == std::ssize(plan.stages)) return {};
  const Program& program = plan.program;
  const Store& product = plan.stages[stage].stores.front();
  const Stage& next = plan.stages[stage + 1];
  const auto reads_results = [&](const Store& store) {
    return !loads_of(program, store, product.tensor).empty();
  };
  if (next.kind != Stage::Map || std::ranges::none_of(next.stores, reads_results)) return {};
  if (!is_sole_reader(program, product, next)) {
    return {.obstacle =
                "another stage reads the product too, or the product reads what this writes"};
  }
  if (contraction.column != product.variables.back()) {
    return {.obstacle = "the product's columns aren't its last index"};
  }

  Sinks sinks;
  if (next.stores.size() == 1) sinks.combine = find_combine(program, product, next.stores[0]);
  if (next.stores.size() == 2) sinks.quantizer = find_quantizer(program, product, next);
  if (sinks.combine || sinks.quantizer) return sinks;
  return {.obstacle = fmt::format(
              "it neither adds up runs of at most {} whole rows, nor makes only a scale and "
              "one-byte codes for each {} columns of a row",
              kLongestRun, kBlockUnit)};
}

}  // namespace isobit::codegen::plan
