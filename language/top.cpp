#include "language/top.h"

#include "support/error.h"

namespace isobit::language {
namespace {

// An Int that orders Floats as `<` does, with both zeros equal and NaN below all.
NodeId sort_key(Program& program, NodeId score) {
  if (program[score].type.kind == Type::Int) return score;
  constexpr int64_t kSign = int64_t{1} << 31;
  const NodeId sign = program.integer(kSign);
  const NodeId bits = program.apply(Op::Bits, {score});
  const NodeId key = program.apply(Op::Select, {program.apply(Op::Less, {bits, sign}), bits,
                                                program.apply(Op::Sub, {sign, bits})});
  return program.apply(Op::Select,
                       {program.apply(Op::Equal, {score, score}), key, program.integer(-kSign)});
}

// Wraps `body` in a let over its free variables, so that the planner is free to store it.
NodeId as_let(Program& program, std::string_view name, NodeId body, Span span) {
  Let let{.name = fmt::format("{}{}", name, program.lets.size()), .span = span};
  Node use{.op = Op::Let, .type = program[body].type, .span = span};
  std::unordered_map<VarId, NodeId> parameters;
  for (const VarId variable : std::vector(program.free_variables(body))) {
    let.parameters.push_back(program.add_variable({program.variables[variable].name}));
    parameters[variable] = program.variable(let.parameters.back());
    use.operands.push_back(program.variable(variable));
  }
  let.body = substitute(program, body, parameters);
  use.value = static_cast<int64_t>(program.lets.size());
  program.lets.push_back(std::move(let));
  return program.add(std::move(use));
}

}  // namespace

NodeId select_top(Program& program, VarId candidate, NodeId condition, NodeId score, NodeId rank,
                  Span span) {
  const auto choose = [&](NodeId test, NodeId then, NodeId otherwise) {
    return program.apply(Op::Select, {test, then, otherwise}, span);
  };
  const auto reduce = [&](Op op, VarId variable, NodeId test, NodeId term) {
    return program.add({.op = op, .value = variable, .operands = {test, term}, .span = span});
  };

  const VarId rival = program.add_variable(program.variables[candidate]);
  const NodeId own_id = program.variable(candidate);
  const NodeId rival_id = program.variable(rival);
  const NodeId key = as_let(program, "top_key", sort_key(program, score), span);
  const NodeId rival_key = substitute(program, key, {{candidate, rival_id}});
  const NodeId beats = choose(program.apply(Op::Less, {rival_id, own_id}),
                              program.apply(Op::LessEqual, {key, rival_key}),
                              program.apply(Op::Less, {key, rival_key}));
  const NodeId competes = substitute(program, condition, {{candidate, rival_id}});
  const NodeId count =
      reduce(Op::Sum, rival, competes, choose(beats, program.integer(1), program.integer(0)));

  const NodeId ranked = program.apply(Op::Equal, {as_let(program, "top_rank", count, span), rank});
  const NodeId found =
      reduce(Op::MaxOf, candidate, choose(condition, ranked, program.boolean(false)), own_id);
  return program.apply(Op::Max, {found, program.integer(-1)}, span);
}

}  // namespace isobit::language
