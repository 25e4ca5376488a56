// The evaluator's loops.
#include "language/loops.h"

#include "reference/evaluator.h"

namespace isobit::reference {

std::vector<Lanes> Evaluator::run_turns(const language::Node& loop,
                                        FunctionRef<bool(language::VarId)> is_needed,
                                        FunctionRef<void()> visit) {
  const std::vector<language::Carry> carries = carries_of(program_, loop);
  std::vector<Lanes> held(carries.size());
  const auto take = [&](language::NodeId language::Carry::* part) {
    for (size_t i = 0; i < carries.size(); ++i) {
      if (is_needed(carries[i].variable)) held[i] = evaluate(carries[i].*part);
    }
  };
  take(&language::Carry::start);
  const Word last = evaluate(loop.operands[1])[0];
  for (Word position = evaluate(loop.operands[0])[0]; position < last; ++position) {
    Scope scope(*this);
    scope.bind(static_cast<language::VarId>(loop.value), Lanes(position));
    for (size_t i = 0; i < carries.size(); ++i) scope.bind(carries[i].variable, held[i]);
    visit();
    take(&language::Carry::next);
  }
  return held;
}

// Lanes that may differ in their bounds take their turns one after another.
std::vector<Lanes> Evaluator::run_loop(language::NodeId id) {
  const language::Node& loop = program_[id];
  const auto run = [&] { return run_turns(loop, [](language::VarId) { return true; }, [] {}); };
  if (common_size(evaluate(std::span(loop.operands).first(2))) == 1) return run();

  std::vector<Lanes> results(carries_of(program_, loop).size());
  for (Lanes& result : results) result = Lanes::unset(lanes_of(id));
  for (int lane = 0; lane < lanes_of(id); ++lane) {
    Scope scope(*this);
    bind_lane(scope, id, lane);
    const std::vector<Lanes> own = run();
    for (size_t i = 0; i < own.size(); ++i) results[i].begin()[lane] = own[i][0];
  }
  return results;
}

}  // namespace isobit::reference
