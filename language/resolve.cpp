#include "language/resolve.h"

#include <set>
#include <span>
#include <utility>

#include "language/builtins.h"
#include "language/library.h"
#include "language/parser.h"
#include "language/spelling.h"
#include "support/error.h"
#include "support/text.h"
#include "templates/templates.h"

namespace isobit::language {
namespace {

struct Symbol {
  enum Kind : uint8_t { Value, Type, Function, Let, Input, InOut, Output } kind = Value;
  size_t rank = 0;  // Of a Function, its number of arguments.
};

// The shipped file of functions that would make `name` available.
std::optional<std::string_view> file_with(std::string_view name) {
  if (name.starts_with('_')) return std::nullopt;
  for (const std::string_view file : templates::functions_names()) {
    const Source source = normalized({"", std::string(*templates::functions_source(file))});
    for (const FunctionSyntax& function : parse_file(source).functions) {
      if (function.name.text == name) return file;
    }
  }
  return std::nullopt;
}

class Resolver {
 public:
  Resolver(const Source& source, const Library& library) : source_(source), library_(library) {}

  void function(FunctionSyntax& function) {
    function_ = &function;
    for (const Formal& formal : function.parameters) {
      define(formal.name,
             {formal.kind == Formal::Function ? Symbol::Function : Symbol::Value, formal.arity});
      function.is_scalar &= formal.kind == Formal::Scalar;
    }
    for (const LetSyntax& local : function.locals) {
      let(local);
      function.is_scalar &= local.parameters.empty();
    }
    check(function.result);
  }

  void kernel(const Signature& signature, KernelSyntax& kernel) {
    for (const std::string& name : signature.type_parameters) scope_[name] = {Symbol::Type};
    for (const std::string& name : signature.static_sizes) scope_[name] = {};
    for (const std::string& name : signature.dyn_sizes) scope_[name] = {};
    for (const ParameterSyntax& parameter : kernel.parameters) {
      const auto kind = parameter.role == Role::Input   ? Symbol::Input
                        : parameter.role == Role::InOut ? Symbol::InOut
                                                        : Symbol::Output;
      define(parameter.name, {kind, parameter.shape().size()});
    }
    for (const Expr& requirement : kernel.requirements) check(requirement);

    size_t lets_done = 0;
    for (StoreSyntax& next : kernel.stores) {
      while (lets_done < next.lets_above) let(kernel.lets[lets_done++]);
      store(next);
    }
    while (lets_done < kernel.lets.size()) let(kernel.lets[lets_done++]);
    check_all_written(kernel);
  }

 private:
  void define(const Identifier& name, Symbol symbol) {
    if (scope_.emplace(name.text, symbol).second) return;
    fail_at(source_, name.span, fmt::format("`{}` is already defined", name.text),
            "choose another name");
  }

  void let(const LetSyntax& let) {
    for (const Identifier& parameter : let.parameters) define(parameter, {});
    check(let.body);
    for (const Identifier& parameter : let.parameters) scope_.erase(parameter.text);
    define(let.name, {Symbol::Let, let.parameters.size()});
  }

  void store(StoreSyntax& store) {
    const Expr& target = store.target;
    const Symbol symbol = look_up(target);
    if (symbol.kind != Symbol::InOut && symbol.kind != Symbol::Output) {
      fail_at(source_, target.span, fmt::format("`{}` can't be written", target.text),
              symbol.kind == Symbol::Input ? "declare it `inout`, or write an output"
                                           : "store to an output or an inout");
    }
    if (!written_.insert(target.text).second) {
      fail_at(source_, target.span, fmt::format("`{}` is written twice", target.text),
              "write it in one store, choosing its value with `if`");
    }
    check_rank(source_, target, target.span, symbol.rank);
    for (const Expr& index : target.operands) find_variables(index, store.variables);
    if (symbol.kind == Symbol::Output) check_covers_output(store);
    for (const Expr& index : target.operands) check(index);
    check(store.value);
    check(store.condition);
    for (const Identifier& variable : store.variables) scope_.erase(variable.text);
  }

  // The names in a store's indices that mean nothing else are its variables.
  void find_variables(const Expr& index, std::vector<Identifier>& variables) {
    std::set<std::string_view> reduced;
    for_each_part(index, [&](const Expr& part) {
      if (part.kind == Expr::Reduce) reduced.insert(part.operands[Expr::Variable].text);
      if (part.kind != Expr::Name || scope_.contains(part.text)) return;
      if (reduced.contains(part.text)) return;
      variables.push_back({part.text, part.span});
      define(variables.back(), {});
    });
  }

  void check_covers_output(const StoreSyntax& store) const {
    const std::string problem =
        fmt::format("this leaves part of the output `{}` unwritten", store.target.text);
    for (size_t axis = 0; axis < store.target.operands.size(); ++axis) {
      const Expr& index = store.target.operands[axis];
      if (index.kind != Expr::Name || axis >= store.variables.size() ||
          store.variables[axis].text != index.text) {
        fail_at(source_, index.span, problem,
                "index each axis by a new variable, or make the tensor an `inout`");
      }
    }
    if (store.condition.kind != Expr::Absent) {
      fail_at(source_, store.condition.span, problem,
              "choose the value with `if`, or make the tensor an `inout`");
    }
  }

  void check_all_written(const KernelSyntax& kernel) const {
    for (const ParameterSyntax& parameter : kernel.parameters) {
      if (parameter.role == Role::Input || written_.contains(parameter.name.text)) continue;
      fail_at(source_, parameter.name.span,
              fmt::format("`{}` is never written", parameter.name.text),
              parameter.role == Role::InOut ? "store to it, or drop `inout`" : "store to it");
    }
    if (written_.empty()) {
      fail_at(source_, kernel.name.span, fmt::format("`{}` writes nothing", kernel.name.text),
              "give it an output or an inout");
    }
  }

  Symbol look_up(const Expr& use) const {
    const auto found = scope_.find(use.text);
    if (found != scope_.end() && use.home == nullptr) return found->second;
    std::vector<std::string_view> known;
    known.reserve(scope_.size());
    for (const auto& entry : scope_) known.push_back(entry.first);
    const char* remedy =
        function_ != nullptr ? "a function sees only its own parameters; pass it in"
        : use.kind == Expr::Name
            ? "an index is bound by a store, a let, or a reduction such as sum(k: ...)"
            : "declare it as a parameter, or with a `let` above this line";
    fail_at(source_, use.span, fmt::format("unknown name `{}`", use.text),
            suggest(use.text, known, remedy));
  }

  void check_read(const Expr& use) const {
    const Symbol symbol = look_up(use);
    if (symbol.kind == Symbol::Type) {
      fail_at(source_, use.span, fmt::format("`{}` is a type, not a value", use.text),
              fmt::format("to cast, write {}(value)", use.text));
    }
    if (symbol.kind == Symbol::Function) {
      fail_at(source_, use.span, fmt::format("`{}` is a function, not a value", use.text),
              fmt::format("call it, as in {}(value)", use.text));
    }
    if (symbol.kind == Symbol::Output) {
      fail_at(source_, use.span, fmt::format("the output `{}` can't be read", use.text),
              "name the value with `let`, and use that in both places");
    }
    if (!use.operands.empty() && is_scalar_parameter(use.text)) {
      fail_at(source_, use.span, fmt::format("`{}` is one value, and has no axes", use.text),
              fmt::format("to take a slice, declare the parameter as {}[i]", use.text));
    }
    check_rank(source_, use, use.span, symbol.rank);
  }

  bool is_scalar_parameter(std::string_view name) const {
    return function_ != nullptr &&
           std::ranges::any_of(function_->parameters, [&](const Formal& each) {
             return each.name.text == name && each.kind == Formal::Scalar;
           });
  }

  [[noreturn]] void unknown_function(const Expr& call) const {
    const std::string problem = fmt::format("unknown function `{}`", call.text);
    if (is_scalar_parameter(call.text)) {
      fail_at(source_, call.span, problem,
              fmt::format("to take a function, declare the parameter as {}(value)", call.text));
    }
    if (scope_.contains(call.text)) {
      fail_at(source_, call.span, problem, "index a tensor or a let with square brackets");
    }
    if (const auto file = file_with(call.text)) {
      fail_at(source_, call.span, problem, fmt::format("write `import {}` above", *file));
    }
    std::vector<std::string_view> known(std::begin(kReductions), std::end(kReductions));
    for (const Builtin& builtin : kBuiltins) {
      if (builtin.arity == call.operands.size()) known.push_back(builtin.name);
    }
    for (const DTypeInfo& info : kDTypes) known.push_back(info.name);
    std::ranges::copy(function_names(library_), std::back_inserter(known));
    const auto spelt = parse_dtype(call.text);
    fail_at(source_, call.span, problem,
            suggest(spelt ? name_of(*spelt) : call.text, known, "define it with `fn`"));
  }

  // The parameters of what `call` names, which may also be a function that is passed by name.
  std::span<const Formal> formals_of(const Expr& call) {
    const auto scalars = [&](size_t count) -> std::span<const Formal> {
      return scalars_.try_emplace(count, count).first->second;
    };
    const auto symbol = call.home == nullptr ? scope_.find(call.text) : scope_.end();
    if (symbol != scope_.end()) {
      if (symbol->second.kind == Symbol::Type) return scalars(1);
      if (symbol->second.kind == Symbol::Function) return scalars(symbol->second.rank);
    }
    const Callee callee = find_function(call.home != nullptr ? *call.home : library_, call.text);
    if (callee.function == nullptr) {
      if (dtype_named(call.text)) return scalars(1);
      if (const Builtin* builtin = find_builtin(call.text)) return scalars(builtin->arity);
      unknown_function(call);
    }
    if (function_ == nullptr) return callee.function->parameters;
    if (callee.library == &library_ &&
        callee.function->name.span.offset >= function_->name.span.offset) {
      fail_at(source_, call.span,
              callee.function == function_
                  ? fmt::format("`{}` calls itself", call.text)
                  : fmt::format("`{}` is defined below its caller", call.text),
              "functions are inlined, so there is no recursion: each calls only those above it");
    }
    function_->is_scalar &= is_left_to_lowering(callee, library_);
    return callee.function->parameters;
  }

  void check_call(const Expr& call) {
    const std::span<const Formal> formals = formals_of(call);
    check_arity(source_, call, call.span, formals.size());
    for (size_t i = 0; i < formals.size(); ++i) {
      const Expr& argument = call.operands[i];
      check_argument(source_, formals[i], argument, argument.span);
      if (formals[i].kind == Formal::Function) {
        formals_of(argument);
        continue;
      }
      const bool outer = std::exchange(in_slice_, in_slice_ || formals[i].kind == Formal::Indexed);
      check(argument);
      in_slice_ = outer;
    }
  }

  void check_reduction(const Expr& reduction) {
    const auto& parts = reduction.operands;
    const bool has_rank = reduction.text == "top";
    check(parts[Expr::Extent]);
    check(parts[Expr::Start]);
    if (has_rank) check(parts[Expr::Rank]);
    define({parts[Expr::Variable].text, parts[Expr::Variable].span}, {});
    check(parts[Expr::Condition]);
    check(parts[Expr::Term]);
    if (!has_rank) check(parts[Expr::SecondTerm]);
    scope_.erase(parts[Expr::Variable].text);
  }

  // `own` has the names that the block may assign to. Those that these statements add end here.
  void check_statements(std::span<const Expr> statements, std::vector<std::string> own) {
    const size_t inherited = own.size();
    for (const Expr& each : statements) {
      if (each.kind == Expr::For) {
        check(each.operands[Expr::First]);
        check(each.operands[Expr::Last]);
        define({each.text, each.span}, {});
        check_statements(std::span(each.operands).subspan(Expr::Statements), own);
        scope_.erase(each.text);
        continue;
      }
      check(each);
      if (each.kind == Expr::Define) define({own.emplace_back(each.text), each.span}, {});
      if (each.kind != Expr::Assign || std::ranges::count(own, each.text) > 0) continue;
      fail_at(source_, each.span, fmt::format("`{}` can't be assigned to", each.text),
              "a block changes only what it has named with `let`");
    }
    for (const std::string& name : std::span(own).subspan(inherited)) scope_.erase(name);
  }

  void check(const Expr& expr) {
    if (expr.kind == Expr::Block) return check_statements(expr.operands, {});
    if (expr.kind == Expr::Reduce) return check_reduction(expr);
    if (expr.kind == Expr::Call) return check_call(expr);
    if (is_read(expr)) check_read(expr);
    if (expr.kind == Expr::Hole && !in_slice_) {
      fail_at(source_, expr.span, "a slice isn't a value",
              "give an index, or pass the slice to a function that takes one, as fn f(x[i]) does");
    }
    for (const Expr& operand : expr.operands) check(operand);
  }

  const Source& source_;
  const Library& library_;
  FunctionSyntax* function_ = nullptr;
  bool in_slice_ = false;
  std::map<std::string, Symbol, std::less<>> scope_;
  std::set<std::string_view> written_;
  std::map<size_t, std::vector<Formal>> scalars_;  // By their number.
};

// Reductions and shapes give these a meaning of their own, and a constant input becomes
// `from_bits`. The list can't grow: a released program may have a function of any other name.
bool is_reserved(std::string_view name) {
  constexpr std::string_view kReserved[] = {"dot", "fold", "from_bits", "max", "min", "sum", "top"};
  return std::ranges::count(kReserved, name) > 0;
}

}  // namespace

void resolve(const Source& source, std::vector<FunctionSyntax> functions, Library& library) {
  std::vector<FunctionSyntax*> in_order;
  for (FunctionSyntax& function : functions) {
    const Identifier name = function.name;
    const auto [entry, fresh] = library.functions.emplace(name.text, std::move(function));
    check_function_name(source, name, fresh);
    in_order.push_back(&entry->second);
  }
  for (FunctionSyntax* function : in_order) Resolver(source, library).function(*function);
}

void resolve(const Source& source, const Signature& signature, KernelSyntax& kernel) {
  Resolver(source, *kernel.library).kernel(signature, kernel);
}

void check_function_name(const Source& source, const Identifier& name, bool is_new) {
  if (is_new && !is_reserved(name.text)) return;
  fail_at(source, name.span,
          fmt::format("`{}` is {}", name.text, is_new ? "built in" : "already defined"),
          "choose another name");
}

void check_arity(const Source& source, const Expr& call, Span place, size_t arity) {
  if (call.operands.size() == arity) return;
  fail_at(source, place,
          fmt::format("`{}` takes {}, but is given {}", call.text,
                      count_of(arity, "argument", "arguments"), call.operands.size()),
          call.operands.size() < arity ? "add what is missing" : "remove the rest");
}

void check_rank(const Source& source, const Expr& use, Span place, size_t rank) {
  if (use.operands.size() == rank) return;
  fail_at(source, place,
          fmt::format("`{}` has {}, but is given {}", use.text, count_of(rank, "axis", "axes"),
                      count_of(use.operands.size(), "index", "indices")),
          "give it one index for each axis");
}

void check_argument(const Source& source, const Formal& formal, const Expr& argument, Span place) {
  if (formal.kind == Formal::Function && argument.kind != Expr::Name) {
    fail_at(source, place, fmt::format("`{}` is a function, but this isn't", formal.name.text),
            "pass the name of a function or of a type");
  }
  if (formal.kind == Formal::Indexed && !argument.has_hole) {
    fail_at(source, place,
            fmt::format("the parameter `{}` has {}, but this is one value", formal.name.text,
                        count_of(formal.arity, "axis", "axes")),
            "pass a slice, with `:` for each axis that stays open, as in x[t, :]");
  }
}

}  // namespace isobit::language
