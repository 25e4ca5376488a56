#include "codegen/map/loop.h"

#include <algorithm>
#include <set>

#include "codegen/map/reduction.h"
#include "language/loops.h"

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;

// Which nodes of a reduction or a Loop that is about to be emitted may differ between lanes.
class Variation {
 public:
  Variation(const Evaluator& evaluator, const Frame& frame, NodeId root)
      : e_(evaluator), program_(evaluator.nest.program()), frame_(frame) {
    if (frame.width == 1) return;
    // A carry that varies in one turn makes others vary in the next.
    for (bool has_grown = true; has_grown;) {
      const size_t before = varying_.size();
      seen_.clear();
      visit(root);
      has_grown = varying_.size() > before;
    }
  }

  bool operator[](NodeId id) const { return varying_.contains(id); }

 private:
  // Its value, if a frame has it already.
  const Lanes* known(NodeId id) const {
    for (const Frame* owner = &frame_; owner != nullptr; owner = owner->parent) {
      if (const auto found = owner->values.find(id); found != owner->values.end())
        return &found->second;
    }
    return nullptr;
  }

  bool visit(NodeId id) {
    if (!seen_.insert(id).second) return (*this)[id];
    const Lanes* lanes = known(id);
    if (lanes != nullptr ? !lanes->is_uniform() : derive(id)) varying_.insert(id);
    return (*this)[id];
  }

  bool derive(NodeId id) {
    const language::Node& node = program_[id];
    if (node.op == Op::Result) {
      visit(node.operands[0]);
      return (*this)[carries_of(program_, program_[node.operands[0]])[node.value].node];
    }
    bool varies = false;
    for (const NodeId operand : node.operands) varies |= visit(operand);
    if (!is_reduction(node.op)) return varies;
    // A reduction under a condition that varies has to keep all its lanes.
    for (const Literal literal : e_.nest[id].guard.literals) {
      varies |= visit(literal.condition);
    }
    if (node.op != Op::Loop) return varies;
    const bool in_bounds = (*this)[node.operands[0]] || (*this)[node.operands[1]];
    for (const language::Carry& carry : carries_of(program_, node)) {
      if (in_bounds || (*this)[carry.start] || (*this)[carry.next]) varying_.insert(carry.node);
    }
    return varies;
  }

  const Evaluator& e_;
  const language::Program& program_;
  const Frame& frame_;
  std::set<NodeId> seen_;
  std::set<NodeId> varying_;
};

// One lane stands for all.
Frame as_one_lane(const Evaluator& evaluator, const Frame& frame) {
  const Mask& mask = frame.active;
  Frame copy = frame;
  copy.width = 1;
  copy.active = {evaluator.b.both(mask.uniform, evaluator.math(frame.width).holds_in_any(mask))};
  return copy;
}

// The carries' last values. `takes_turn` says which lanes take a turn, unless all do.
Values run_turns(Evaluator& e, const Frame& frame, NodeId id, Value first, Value last,
                 const std::function<std::optional<Lanes>(Value)>& takes_turn) {
  const language::Program& program = e.nest.program();
  const std::vector<language::Carry> carries = carries_of(program, program[id]);
  const auto variable = static_cast<language::VarId>(program[id].value);
  const LaneMath math = e.math(frame.width);
  const Variation varies(e, frame, id);
  const auto values = [&](const Frame& in, NodeId language::Carry::* part) {
    Values found;
    for (const language::Carry& carry : carries) {
      const Lanes& lanes = e.value(in, carry.*part);
      found.push_back(varies[carry.node] ? math.expand(lanes) : math.lane(lanes, e.b.index(0)));
    }
    return found;
  };
  return e.b.carry(
      first, last, values(frame, &language::Carry::start), [&](Value position, const Values& held) {
        Frame turn{e.nest.scope_of_variable(variable), &frame, frame.width, 1, frame.active};
        const std::optional<Lanes> takes = takes_turn(position);
        if (takes) turn.active = math.narrow(turn.active, *takes);
        turn.variables[variable] = {position};
        for (size_t i = 0; i < held.size(); ++i) turn.variables[carries[i].variable] = {held[i]};
        e.run({&turn, 1});
        Values next = values(turn, &language::Carry::next);
        for (size_t i = 0; takes && i < held.size(); ++i)
          next[i] = e.b.select(takes->value, next[i], held[i]);
        return next;
      });
}

}  // namespace

Values emit_loop(Evaluator& evaluator, const Frame& frame, NodeId loop) {
  Builder& b = evaluator.b;
  const language::Node& node = evaluator.nest.program()[loop];
  const LaneMath math = evaluator.math(frame.width);
  const Lanes first = evaluator.value(frame, node.operands[0]);
  const Lanes last = evaluator.value(frame, node.operands[1]);
  // Where nothing needs the loop, its bounds may be anything.
  const Mask needed = evaluator.mask(frame, evaluator.nest[loop].guard.literals);
  const auto unless_idle = [&](Value from, Value to) {
    const Value any = b.both(needed.uniform, math.holds_in_any(needed));
    return any ? b.select(any, to, from) : to;
  };
  evaluator.memory.open(evaluator.thread);
  if (first.is_uniform() && last.is_uniform()) {
    return run_turns(evaluator, frame, loop, first.value, unless_idle(first.value, last.value),
                     [](Value) { return std::nullopt; });
  }
  // The lanes take the turns of any of them together.
  Value runs = b.compare(IntCompare::Less, math.expand(first), math.expand(last));
  for (const Lanes& condition : needed.conditions) runs = b.both(runs, condition.value);
  const auto extreme = [&](std::string_view name, const Lanes& bound, int64_t otherwise) {
    const Value all = math.expand(bound);
    return b.intrinsic(name, {b.select(runs, all, b.constant(all.type, otherwise))}, kI64);
  };
  const Value from = extreme("vector.reduce.smin", first, INT64_MAX);
  const Value to = extreme("vector.reduce.smax", last, INT64_MIN);
  return run_turns(evaluator, frame, loop, from, unless_idle(from, to), [&](Value position) {
    const Value all = b.splat(position, frame.width);
    return Lanes{b.both(b.compare(IntCompare::LessEqual, math.expand(first), all),
                        b.compare(IntCompare::Less, all, math.expand(last)))};
  });
}

Value reduce_in_loop(Evaluator& evaluator, const Frame& frame, NodeId reduction) {
  const language::Node& node = evaluator.nest.program()[reduction];
  if (frame.width == 1 || Variation(evaluator, frame, reduction)[reduction]) {
    return reduce(evaluator, frame, node);
  }
  return reduce(evaluator, as_one_lane(evaluator, frame), node);
}

}  // namespace isobit::codegen::map
