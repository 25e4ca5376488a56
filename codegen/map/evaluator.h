// Emits the nodes of a store's nest for one thread.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "codegen/map/memory.h"

namespace isobit::codegen::map {

// One turn of a scope. An unrolled loop has several at once.
struct Frame {
  int scope = Nest::kRow;
  const Frame* parent = nullptr;
  int width = 1;
  int threads = 1;  // Those of the group that are in this same turn, and so can share a reduction.
  Mask active;      // Whether the turn exists.
  std::unordered_map<language::VarId, Lanes> variables;
  std::unordered_map<language::NodeId, Lanes> values;
  std::unordered_map<language::NodeId, Values> results;  // Of each Loop.
};

class Evaluator {
 public:
  Evaluator(Builder& builder, Machine& machine, Memory& memory, const Launch& launch,
            const Part& part, Value thread);

  LaneMath math(int width) const { return {b, machine, width}; }

  // Computes all the nodes of the frames' scopes, phase by phase, so that every load of a phase is
  // issued before any is used. A frame's parent is complete already, or is among them.
  void run(std::span<Frame> frames);

  const Lanes& value(const Frame& frame, language::NodeId id) const;
  std::vector<Lanes> values(const Frame& frame, std::span<const language::NodeId> ids) const;
  // The frame's active lanes at which all the literals hold.
  Mask mask(const Frame& frame, std::span<const Literal> literals) const;

  Builder& b;
  Machine& machine;
  Memory& memory;
  const Launch& launch;
  const Nest& nest;
  const Value thread;  // In the block.

 private:
  Lanes compute(Frame& frame, language::NodeId id);
  PendingLoad issue(const Frame& frame, language::NodeId id);

  std::unordered_set<language::NodeId> raw_bits_;
};

}  // namespace isobit::codegen::map
