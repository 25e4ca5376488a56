// Lowers blocks. A name stands for its latest value, and a loop carries those that it assigns to.
#include <algorithm>

#include "language/lowering.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// What the planner and the cost models take a loop's length to be.
constexpr int64_t kAssumedTurns = 16;

// The assignments in a loop, and in those inside it, one for each name.
void find_assignments(const Expr& loop, std::vector<const Expr*>& found) {
  for (const Expr& statement : std::span(loop.operands).subspan(Expr::Statements)) {
    if (statement.kind == Expr::For) find_assignments(statement, found);
    if (statement.kind != Expr::Assign) continue;
    if (std::ranges::count(found, statement.text, &Expr::text) == 0) found.push_back(&statement);
  }
}

}  // namespace

Value Lowering::block(const Expr& expr, Frame& frame) {
  Frame inner = frame;
  run_statements(std::span(expr.operands).first(expr.operands.size() - 1), inner);
  return lower(expr.operands.back(), inner);
}

void Lowering::run_statements(std::span<const Expr> statements, Frame& frame) {
  for (const Expr& statement : statements) {
    if (statement.kind == Expr::For) {
      run_loop(statement, frame);
    } else {
      frame.locals[statement.text] = lower(statement.operands[0], frame);
    }
  }
}

void Lowering::run_loop(const Expr& loop, Frame& frame) {
  const Span span = frame.place(loop);
  const auto bound = [&](const Expr& part) {
    return part.kind == Expr::Absent ? program_.integer(0) : typing_.integer(lower(part, frame));
  };
  const auto carried = [&](const std::string& name, Type type, int64_t extent) {
    const VarId variable = program_.add_variable({name, program_.integer(extent), true});
    return program_.add({Op::Carried, type, variable, {}, 0, span});
  };
  std::vector operands{bound(loop.operands[Expr::First]), bound(loop.operands[Expr::Last])};
  const NodeId position = carried(loop.text, {Type::Int}, kAssumedTurns);

  std::vector<const Expr*> changed;
  find_assignments(loop, changed);
  std::erase_if(changed, [&](const Expr* each) { return !frame.locals.contains(each->text); });
  Frame turn = frame;
  turn.locals[loop.text] = {position, span};
  for (const Expr* each : changed) {
    const NodeId start = typing_.number(frame.locals.at(each->text));
    const NodeId node = carried(each->text, program_[start].type, 1);
    turn.locals[each->text] = {node, span};
    operands.insert(operands.end(), {node, start, start});
  }
  run_statements(std::span(loop.operands).subspan(Expr::Statements), turn);

  std::vector<Type> types;
  for (const Expr* each : changed) {
    NodeId& next = operands[2 + 3 * types.size() + 2];
    const Type type = types.emplace_back(program_[next].type);
    const Value value = turn.locals.at(each->text);
    next = type.kind == Type::Float ? typing_.real(value) : typing_.number(value);
    if (program_[next].type == type) continue;
    typing_.refuse(
        frame.place(*each),
        fmt::format("`{}` starts as a whole number, but the loop makes it a float", each->text),
        "start it as a float, such as 0.0");
  }
  const NodeId whole = program_.add(
      {Op::Loop, {Type::Float}, program_[position].value, std::move(operands), 0, span});
  for (int i = 0; i < std::ssize(changed); ++i) {
    frame.locals[changed[i]->text] = {program_.add({Op::Result, types[i], i, {whole}, 0, span}),
                                      span};
  }
}

}  // namespace isobit::language
