#include "language/lowering.h"

#include <algorithm>

#include "language/builtins.h"
#include "language/fold.h"
#include "language/library.h"
#include "language/limits.h"
#include "language/loops.h"
#include "support/error.h"

namespace isobit::language {

Lowering::Lowering(const KernelSyntax& kernel, const Bindings& bindings, Program& program,
                   Selections& selections)
    : kernel_(kernel),
      bindings_(bindings),
      program_(program),
      selections_(selections),
      typing_(program) {
  for (const auto& [name, value] : bindings.sizes) sizes_[name] = program.integer(value);
  for (int i = 0; i < program.dyn_sizes.size(); ++i) {
    sizes_[program.dyn_sizes[i]] = program.add({Op::Size, {Type::Int}, i});
  }
}

NodeId Lowering::extent(const Expr& expr) {
  Frame frame;
  return checked_extent(typing_.integer(lower(expr, frame)), expr.span);
}

NodeId Lowering::requirement(const Expr& expr) {
  Frame frame;
  return checked_extent(typing_.condition(lower(expr, frame)), expr.span);
}

NodeId Lowering::checked_extent(NodeId node, Span span) {
  const Traits traits = typing_.traits(node);
  if (!traits.of_sizes) {
    typing_.refuse(
        span, "this may depend on sizes and whole numbers only",
        "test indices and data with `where` or `if`, as in sum(k < N where k <= t: ...)");
  }
  if (!traits.is_extent()) {
    typing_.refuse(span, fmt::format("this size has more than {} terms", kMaxExtentTerms),
                   "simplify it");
  }
  return node;
}

void Lowering::add_tensor(Tensor tensor) {
  tensors_[tensor.name] = static_cast<TensorId>(program_.tensors.size());
  program_.tensors.push_back(std::move(tensor));
}

void Lowering::add_let(const LetSyntax& syntax) {
  Frame frame;
  Let let{.name = syntax.name.text, .span = syntax.name.span};
  for (const Identifier& name : syntax.parameters) {
    let.parameters.push_back(bind_variable(name.text, frame));
  }
  const Value body = lower(syntax.body, frame);
  let.body = body.node;
  NamedLet& named = lets_[syntax.name.text] = {.syntax = &syntax, .body = body};
  // Index arithmetic is inlined, so that the prover and the routes see through it.
  if (!typing_.traits(let.body).data) return;
  named.id = static_cast<int>(program_.lets.size());
  program_.lets.push_back(std::move(let));
}

void Lowering::add_store(const StoreSyntax& syntax) {
  Frame frame;
  Store store{.tensor = tensors_.at(syntax.target.text), .span = syntax.target.span};
  for (const Identifier& name : syntax.variables) {
    store.variables.push_back(bind_variable(name.text, frame));
  }
  store.indices = indices(syntax.target, frame);
  store.checked = data_axes(store.indices);
  store.condition = optional_condition(syntax.condition, frame);
  const Value value = lower(syntax.value, frame);

  const Tensor& tensor = program_.tensors[store.tensor];
  for (size_t axis = 0; axis < store.indices.size(); ++axis) {
    const Node& index = program_[store.indices[axis]];
    if (index.op == Op::Var) ranges_[index.value].direct = {{tensor.shape[axis], tensor.name}};
  }
  for (size_t i = 0; i < store.variables.size(); ++i) {
    infer_range(store.variables[i], syntax.variables[i].span,
                "let it index, by itself, axes of just one size");
  }
  const std::string& type = kernel_.arguments[store.tensor].type.text;
  store.value = typing_.stored(tensor, tensor.is_index ? "i64" : type, value);
  program_.stores.push_back(std::move(store));
}

VarId Lowering::bind_variable(const std::string& name, Frame& frame) {
  const VarId variable = program_.add_variable({name});
  frame.locals[name] = {program_.variable(variable)};
  return variable;
}

void Lowering::infer_range(VarId variable, Span span, std::string_view remedy) {
  const Axes& axes = ranges_[variable].nearest();
  const std::string& name = program_.variables[variable].name;
  if (axes.empty()) {
    typing_.refuse(span, fmt::format("`{}` has no range: it indexes no axis by itself", name),
                   remedy);
  }
  if (axes.size() > 1) {
    typing_.refuse(span,
                   fmt::format("`{}` indexes axes of different sizes, in `{}` and `{}`", name,
                               axes.begin()->second, axes.rbegin()->second),
                   remedy);
  }
  program_.variables[variable].extent = axes.begin()->first;
}

Value Lowering::lower(const Expr& expr, Frame& frame) {
  const Span span = frame.place(expr);
  if (++nesting_ > kMaxNesting) refuse_past_limit(program_, span, kMaxNesting, "levels of nesting");
  Value value = dispatch(expr, frame);
  value.span = span;
  --nesting_;
  if (std::max(++operations_, program_.node_count()) > kMaxOperations) {
    refuse_past_limit(program_, span, kMaxOperations, "operations");
  }
  if (typing_.traits(value.node).chain > kMaxChain) {
    refuse_past_limit(program_, span, kMaxChain, "operations in one chain");
  }
  return value;
}

Value Lowering::dispatch(const Expr& expr, Frame& frame) {
  // clang-format off
  switch (expr.kind) {
    case Expr::Integer: return {.node = program_.integer(expr.value), .is_literal = true};
    case Expr::Float: return {typing_.float_constant(expr.value)};
    case Expr::Bool: return {program_.boolean(expr.value != 0)};
    case Expr::Name: case Expr::Index: return read(expr, frame);
    case Expr::Call: return call(expr, frame);
    case Expr::Reduce: return {reduction(expr, frame)};
    case Expr::Block: return block(expr, frame);
    default: return operation(expr, frame);
  }
  // clang-format on
}

std::vector<Value> Lowering::lower_all(const std::vector<Expr>& exprs, Frame& frame) {
  std::vector<Value> values;
  values.reserve(exprs.size());
  for (const Expr& expr : exprs) values.push_back(lower(expr, frame));
  return values;
}

NodeId Lowering::optional_condition(const Expr& expr, Frame& frame) {
  return expr.kind == Expr::Absent ? program_.boolean(true) : typing_.condition(lower(expr, frame));
}

std::vector<NodeId> Lowering::indices(const Expr& expr, Frame& frame) {
  std::vector<NodeId> nodes;
  nodes.reserve(expr.operands.size());
  for (const Expr& index : expr.operands) nodes.push_back(typing_.integer(lower(index, frame)));
  return nodes;
}

uint8_t Lowering::data_axes(const std::vector<NodeId>& indices) {
  unsigned axes = 0;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if (typing_.traits(indices[axis]).data) axes |= 1U << axis;
  }
  return axes;
}

Value Lowering::operation(const Expr& expr, Frame& frame) {
  const std::vector<Value> operands = lower_all(expr.operands, frame);
  const Span span = frame.place(expr);
  if (expr.kind == Expr::If) {
    return computed(typing_.select(operands[0], operands[1], operands[2], span), operands);
  }
  const NodeId node = expr.kind == Expr::Unary
                          ? typing_.unary(expr.text, operands[0], span)
                          : typing_.binary(expr.text, operands[0], operands[1], span);
  // The other operators take whole numbers only, so whoever uses one means to round.
  if (expr.text.find_first_of("+-*/") == std::string::npos) return {node};
  Value result = computed(node, operands);
  // So does whoever computes with a quotient that has a whole part, as in 256 / W * W.
  const auto has_lost_all = [&](const Value& operand) {
    return operand.is_fraction && program_.constant(operand.node).value_or(0) == 0;
  };
  if (expr.kind == Expr::Binary) result.is_fraction &= std::ranges::any_of(operands, has_lost_all);
  result.is_literal = expr.kind == Expr::Unary && operands[0].is_literal;
  // H / G may well be meant to be whole. A number over something hardly is.
  if (expr.text == "/" && operands[0].is_literal && program_[node].type.kind == Type::Int) {
    const int64_t divisor = program_.constant(operands[1].node).value_or(0);
    const int64_t dividend = program_[operands[0].node].value;
    result.is_fraction |= divisor == 0 || apply_integer(Op::Mod, dividend, divisor) != 0;
  }
  return result;
}

Value Lowering::computed(NodeId node, std::span<const Value> operands) {
  const bool is_integer = program_[node].type.kind == Type::Int;
  return {.node = node,
          .is_fraction = is_integer && std::ranges::any_of(operands, &Value::is_fraction)};
}

Value Lowering::read(const Expr& expr, Frame& frame) {
  if (const auto local = frame.locals.find(expr.text); local != frame.locals.end()) {
    return local->second;
  }
  if (const auto size = sizes_.find(expr.text); size != sizes_.end()) return {size->second};
  if (const auto let = lets_.find(expr.text); let != lets_.end()) {
    return use_let(let->second, indices(expr, frame), expr.span);
  }
  return {load(tensors_.at(expr.text), indices(expr, frame), expr.span)};
}

NodeId Lowering::load(TensorId id, std::vector<NodeId> indices, Span span) {
  const Tensor& tensor = program_.tensors[id];
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const Node& index = program_[indices[axis]];
    if (index.op == Op::Var) ranges_[index.value].direct.emplace(tensor.shape[axis], tensor.name);
  }
  const uint8_t checked = data_axes(indices);
  return program_.add(
      {Op::Load, {Type::Element, tensor.dtype}, id, std::move(indices), checked, span});
}

Value Lowering::use_let(const NamedLet& named, std::vector<NodeId> indices, Span span) {
  // At a loaded index the body's own loads must be checked, so they are other nodes.
  if (!named.id || data_axes(indices) != 0) {
    const std::pair use(named.syntax, indices);
    if (const auto known = inlined_.find(use); known != inlined_.end()) return known->second;
    Frame frame;
    for (size_t i = 0; i < indices.size(); ++i) {
      frame.locals[named.syntax->parameters[i].text] = {indices[i]};
    }
    const size_t variables = program_.variables.size();
    const Value value = lower(named.syntax->body, frame);
    // Each use of a reduction binds a variable of its own. All else would come out the same.
    if (program_.variables.size() == variables) inlined_.emplace(use, value);
    return value;
  }
  const Let& let = program_.lets[*named.id];
  for (size_t i = 0; i < indices.size(); ++i) {
    const Node& index = program_[indices[i]];
    if (index.op != Op::Var) continue;
    const Axes& axes = ranges_[let.parameters[i]].nearest();
    ranges_[index.value].through_lets.insert(axes.begin(), axes.end());
  }
  const Type type = program_[let.body].type;
  return computed(program_.add({Op::Let, type, *named.id, std::move(indices), 0, span}),
                  {&named.body, 1});
}

Value Lowering::call(const Expr& expr, Frame& frame) {
  const std::vector<Value> arguments = lower_all(expr.operands, frame);
  const Library* home = frame.library != nullptr ? frame.library : expr.home;
  if (home == nullptr) return {typing_.cast(bindings_.dtypes.at(expr.text), arguments[0])};
  const auto [function, library] = find_function(*home, expr.text);
  if (function == nullptr) {
    if (const auto dtype = dtype_named(expr.text)) return {typing_.cast(*dtype, arguments[0])};
    const Op op = find_builtin(expr.text)->op;
    return computed(typing_.apply(op, arguments, frame.place(expr)), arguments);
  }

  Frame callee{library};
  if (library != kernel_.library.get()) callee.call = frame.place(expr);
  const auto define = [&](const Identifier& name, Value value) {
    callee.locals[name.text] = value;
  };
  for (size_t i = 0; i < arguments.size(); ++i) define(function->parameters[i].name, arguments[i]);
  for (const LetSyntax& local : function->locals) define(local.name, lower(local.body, callee));
  return lower(function->result, callee);
}

NodeId Lowering::reduction(const Expr& expr, Frame& frame) {
  const std::vector<Expr>& parts = expr.operands;
  const Span span = frame.place(expr);
  std::optional<NodeId> extent;
  if (parts[Expr::Extent].kind != Expr::Absent) {
    const Value stated = lower(parts[Expr::Extent], frame);
    extent = at_least_zero(program_, checked_extent(typing_.integer(stated), stated.span));
    if (program_.constant(*extent) > kMaxSize) {
      typing_.refuse(stated.span, "a range may be at most 2^40", "make it smaller");
    }
  }
  const NodeId rank = expr.text == "top" ? typing_.integer(lower(parts[Expr::Rank], frame)) : 0;
  std::optional<NodeId> start;
  if (parts[Expr::Start].kind != Expr::Absent)
    start = typing_.real(lower(parts[Expr::Start], frame));

  const std::string& name = parts[Expr::Variable].text;
  const VarId variable = bind_variable(name, frame);
  const NodeId condition = optional_condition(parts[Expr::Condition], frame);
  const Value term = lower(parts[Expr::Term], frame);
  const bool has_two_terms = expr.text != "top" && parts[Expr::SecondTerm].kind != Expr::Absent;
  const Value second = has_two_terms ? lower(parts[Expr::SecondTerm], frame) : Value{};
  frame.locals.erase(name);
  program_.variables[variable].extent = extent;
  if (!extent) {
    infer_range(variable, frame.place(parts[Expr::Variable]),
                fmt::format("state its range, as in {} < N", name));
  }

  if (expr.text == "dot") {
    std::vector<NodeId> operands = typing_.dot_operands(term, second, condition);
    if (start) operands.push_back(*start);
    return program_.add({Op::Dot, {Type::Float}, variable, std::move(operands), 0, span});
  }
  if (has_two_terms) {
    std::vector operands{condition, typing_.real(term), typing_.real(second)};
    return program_.add({Op::Fold, {Type::Float}, variable, std::move(operands), 0, span});
  }
  const NodeId number = typing_.number(term);
  if (expr.text == "top") {
    const auto varies = [&](NodeId id) { return is_inside_loop(program_, id); };
    if (varies(condition) || varies(number) || varies(rank)) {
      typing_.refuse(span, "a `top` can't depend on the turn of a loop",
                     "compute it before the loop");
    }
    return selections_.select({variable, condition, number, span}, rank, typing_.traits(rank).data);
  }
  return reduce(expr.text, variable, condition, number, span);
}

NodeId Lowering::reduce(std::string_view name, VarId variable, NodeId condition, NodeId term,
                        Span span) {
  const Type type = program_[term].type;
  if (name == "min") {
    // Both reverse the order exactly, and map the identity of `max` to that of `min`.
    const auto flip = [&](NodeId id) {
      return typing_.unary(type.kind == Type::Float ? "-" : "~", {id, span}, span);
    };
    return flip(reduce("max", variable, condition, flip(term), span));
  }
  const bool ordered = name == "fold" && type.kind == Type::Float;
  const Op op = name == "max" ? Op::MaxOf : ordered ? Op::Fold : Op::Sum;
  return program_.add({op, type, variable, {condition, term}, 0, span});
}

}  // namespace isobit::language
