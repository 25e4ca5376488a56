#include "codegen/map/fusion.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Program;
using language::Store;
using language::TensorId;

constexpr int kLocalAlignment = 16;

void keep_at_most(std::vector<NodeId>& leading, size_t count) {
  leading.resize(std::min(leading.size(), count));
}

size_t common_prefix(std::span<const NodeId> a, std::span<const NodeId> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

std::vector<NodeId> extents_of(const Program& program, const Store& store) {
  std::vector<NodeId> extents;
  extents.reserve(store.variables.size());
  for (const language::VarId id : store.variables) extents.push_back(*program.variables[id].extent);
  return extents;
}

std::vector<NodeId> leading_extents(const Program& program, std::span<const Store> stores) {
  std::vector<NodeId> leading = extents_of(program, stores.front());
  for (const Store& store : stores) {
    keep_at_most(leading, common_prefix(leading, extents_of(program, store)));
    for (const NodeId load : loads_of(program, store)) {
      if (std::ranges::count(stores, program[load].value, &Store::tensor) == 0) continue;
      keep_at_most(leading, common_prefix(store.indices, program[load].operands));
    }
  }
  return leading;
}

// Nothing if the size is dyn. It stops counting past what a block can hold.
std::optional<int64_t> bytes_in_slice(const Program& program, const Store& store, int depth) {
  constexpr int64_t kTooMany = kMostLocalBytes + 1;
  int64_t bytes = size_of(program.tensors[store.tensor].dtype);
  for (const language::VarId variable : std::span(store.variables).subspan(depth)) {
    const std::optional<int64_t> extent = program.constant(*program.variables[variable].extent);
    if (!extent) return std::nullopt;
    bytes = std::min(bytes * std::clamp<int64_t>(*extent, 0, kTooMany), kTooMany);
  }
  return bytes;
}

std::set<TensorId> tensors_read(const Program& program, std::span<const Stage> stages) {
  std::set<TensorId> tensors;
  for (const Stage& stage : stages) {
    for (const Store& store : stage.stores) {
      for (const NodeId load : loads_of(program, store)) {
        tensors.insert(static_cast<TensorId>(program[load].value));
      }
    }
  }
  return tensors;
}

}  // namespace

std::optional<Fusion> find_fusion(const Plan& plan, int stage, int more,
                                  std::string_view* obstacle) {
  const auto refuse = [&](std::string_view reason) {
    if (obstacle != nullptr) *obstacle = reason;
    return std::nullopt;
  };
  const Program& program = plan.program;
  const std::span rest = std::span(plan.stages).subspan(stage);
  if (more >= std::ssize(rest)) return refuse("no stage follows");
  Fusion fusion;
  for (const Stage& each : rest.first(more + 1)) {
    const auto scatters = [&](const Store& store) { return is_scatter(program, store); };
    if (each.kind != Stage::Map) return refuse("a dot on a matrix unit starts a launch of its own");
    if (std::ranges::any_of(each.stores, scatters)) return refuse("one of the stores is a scatter");
    if (!fusion.stores.empty()) fusion.after_barrier.insert(each.stores.front().tensor);
    std::ranges::copy(each.stores, std::back_inserter(fusion.stores));
  }
  fusion.leading = leading_extents(program, fusion.stores);

  const std::set<TensorId> needed_later = tensors_read(program, rest.subspan(more + 1));
  for (const Store& store : fusion.stores) {
    const std::optional<int64_t> bytes = bytes_in_slice(program, store, fusion.depth());
    if (!bytes) {
      return refuse("the stores don't share their dyn indices, or read across them");
    }
    const bool is_temporary = program.tensors[store.tensor].role == Role::Temporary;
    if (!is_temporary || needed_later.contains(store.tensor)) continue;
    const int padded = static_cast<int>(round_up(*bytes, kLocalAlignment));
    fusion.locals[store.tensor] = {fusion.slice_bytes, padded};
    fusion.slice_bytes += padded;
    if (fusion.slice_bytes > kMostLocalBytes) {
      return refuse("what passes between the stores would take over 32 KiB of one block's memory");
    }
  }
  return fusion;
}

}  // namespace isobit::codegen::map
