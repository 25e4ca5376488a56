#include "language/inliner.h"

#include <algorithm>

#include "isobit/tensor.h"
#include "language/builtins.h"
#include "language/encodings.h"
#include "language/library.h"
#include "language/limits.h"
#include "language/options.h"
#include "language/precedence.h"
#include "language/resolve.h"
#include "language/spelling.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::language {
namespace {

// An argument with more parts is named once, so that nested calls don't multiply its size.
constexpr size_t kLargestCopied = 64;

size_t parts_of(const Expr& expr) {
  size_t parts = 0;
  for_each_part(expr, [&](const Expr&) { ++parts; });
  return parts;
}

bool reduces(const Expr& expr) {
  return expr.kind == Expr::Reduce || expr.kind == Expr::Block ||
         std::ranges::any_of(expr.operands, reduces);
}

bool is_decided(const Expr& expr) { return expr.kind == Expr::Bool && expr.is_chosen; }

void set_operands(Expr& expr, std::vector<Expr> operands) {
  expr.operands = std::move(operands);
  for (const Expr& operand : expr.operands) expr.depth = std::max(expr.depth, operand.depth + 1);
}

// Calls `visit` on every expression that the kernel holds, with its options and functions.
template <typename Visit>
void for_each_written(const KernelSyntax& kernel, const Visit& visit) {
  for_each_expression(kernel, visit);
  for (const Setting& option : kernel.options) for_each_part(option.value, visit);
  for (const FunctionSyntax& function : kernel.functions) for_each_part(function.result, visit);
}

}  // namespace

const Inliner::Meaning* Inliner::Scope::find(std::string_view name) const {
  const auto found = names.find(name);
  return found != names.end() ? &found->second : outer != nullptr ? outer->find(name) : nullptr;
}

Inliner::Inliner(const Source& source, const Variant& variant, KernelSyntax& plain, int& expanded)
    : source_(source),
      base_(*variant.base),
      plain_(plain),
      expanded_(expanded),
      kernel_{.library = variant.home, .sees_kernel = true} {
  if (variant.home != plain.library.get()) kernel_.call = variant.declared->name.span;
  size_t parts = 0;
  const auto mention = [&](const auto& named) {
    mentioned_.insert(named.text);
    ++parts;
  };
  for_each_written(base_, mention);
  for (const ParameterSyntax& parameter : base_.parameters) mention(parameter.name);
  for (const LetSyntax& let : base_.lets) {
    mention(let.name);
    std::ranges::for_each(let.parameters, mention);
  }
  for (const Identifier& name : base_.generics) {
    mention(name);
    generics_.insert(name.text);
  }
  for (const Setting& option : base_.options) {
    for_each_part(option.value, [&](const Expr& part) {
      if (part.kind != Expr::Binary || part.text != "|") return;
      for (const Expr& choice : part.operands) choices_.insert(choice.text);
    });
  }
  for (const FunctionSyntax& function : base_.functions) {
    const bool is_new = functions_.emplace(function.name.text, &function).second;
    check_function_name(source, placed(function.name),
                        is_new && !generics_.contains(function.name.text));
  }
  if (variant.declared != variant.base) spend(parts, plain.name.span);
}

Identifier Inliner::placed(Identifier name) const {
  name.span = place(name.span);
  return name;
}

void Inliner::declare(const Identifier& name) {
  if (kernel_.names.contains(name.text)) already_defined(name, kernel_);
  declared_.insert(name.text);
}

void Inliner::declare_optional(const Identifier& name, bool is_given) {
  optional_[name.text] = is_given;
}

void Inliner::declare_option(const Identifier& name, Expr value) {
  const bool is_taken = declared_.contains(name.text) || functions_.contains(name.text);
  if (is_taken || !kernel_.names.emplace(name.text, Meaning{.value = std::move(value)}).second) {
    already_defined(name, kernel_);
  }
}

Expr Inliner::in_signature(const Expr& expr) {
  in_signature_ = true;
  Expr result = expand(expr, kernel_);
  in_signature_ = false;
  return result;
}

Expr Inliner::type(const Expr& expr) {
  if (expr.kind == Expr::If) {
    const Expr test = in_signature(expr.operands[0]);
    if (!is_decided(test)) {
      fail_at(source_, test.span, "a parameter's type may depend on options only",
              "test an option, or given(...) of an optional tensor");
    }
    return type(expr.operands[test.value != 0 ? 1 : 2]);
  }
  if (!is_read(expr)) {
    fail_at(source_, place(expr.span), "this isn't a type", "write dtype[sizes]");
  }
  Expr result = copy(expr, kernel_);
  if (const Meaning* option = kernel_.find(expr.text); option && option->value.kind == Expr::Name) {
    result.text = option->value.text;
  }
  for (const Expr& axis : expr.operands) result.operands.push_back(in_signature(axis));
  return result;
}

LetSyntax Inliner::let(const LetSyntax& let) {
  LetSyntax result{.name = placed(let.name), .has_semicolon = let.has_semicolon};
  Scope scope = kernel_.inner();
  for (const Identifier& name : let.parameters)
    result.parameters.push_back(bind_index(name, scope));
  result.body = expand(let.body, scope);
  indices_.clear();
  declare(let.name);
  return result;
}

StoreSyntax Inliner::store(const StoreSyntax& store) {
  // The names in its indices that mean nothing else are its variables.
  Scope scope = kernel_.inner();
  std::set<std::string_view> reduced;
  for_each_part(store.target, [&](const Expr& part) {
    if (part.kind == Expr::Reduce) reduced.insert(part.operands[Expr::Variable].text);
    if (part.kind != Expr::Name || reduced.contains(part.text)) return;
    if (declared_.contains(part.text) || scope.find(part.text) != nullptr) return;
    bind_index({part.text, part.span}, scope);
  });
  StoreSyntax result{.target = copy(store.target, scope, operands_of(store.target, scope)),
                     .value = expand(store.value, scope),
                     .condition = expand(store.condition, scope),
                     .has_semicolon = store.has_semicolon};
  result.lets_above = plain_.lets.size();
  indices_.clear();
  return result;
}

// Expressions.

Expr Inliner::expand(const Expr& expr, const Scope& scope) {
  const Span span = scope.place(expr.span);
  if (scope.is_inlined) spend(1, span);
  Expr result = ++nesting_ > kMaxNesting ? Expr{.depth = nesting_} : dispatch(expr, scope);
  --nesting_;
  if (result.depth > kMaxNesting) {
    refuse_past_limit(source_, plain_.name.text, span, kMaxNesting, "levels of nesting");
  }
  result.brackets = std::max(result.brackets, expr.brackets);
  return result;
}

Expr Inliner::dispatch(const Expr& expr, const Scope& scope) {
  // clang-format off
  switch (expr.kind) {
    case Expr::Name: case Expr::Index: return read(expr, scope);
    case Expr::Call: return call(expr, scope);
    case Expr::Unary: case Expr::Binary: return operation(expr, scope);
    case Expr::If: return conditional(expr, scope);
    case Expr::Reduce: return reduction(expr, scope);
    case Expr::Block: return block(expr, scope);
    default: return copy(expr, scope);
  }
  // clang-format on
}

Expr Inliner::copy(const Expr& expr, const Scope& scope, std::vector<Expr> operands) {
  Expr result{.kind = expr.kind,
              .text = expr.text,
              .span = scope.place(expr.span),
              .value = expr.value,
              .is_dyn = expr.is_dyn,
              .is_tight = expr.is_tight};
  set_operands(result, std::move(operands));
  return result;
}

// The holes of a slice take the indices at which it is read, in order.
std::vector<Expr> Inliner::operands_of(const Expr& expr, const Scope& scope) {
  const size_t holes = std::ranges::count(expr.operands, Expr::Hole, &Expr::kind);
  const bool fills = holes > 0 && scope.holes != nullptr;
  if (fills && holes != scope.holes->size()) {
    fail_at(source_, scope.place(expr.span),
            fmt::format("this slice has {}, but the function takes one with {}",
                        count_of(holes, "axis", "axes"), scope.holes->size()),
            "write one `:` for each index of the function's parameter");
  }
  std::vector<Expr> operands;
  size_t filled = 0;
  for (const Expr& operand : expr.operands) {
    const bool is_filled = fills && operand.kind == Expr::Hole;
    operands.push_back(is_filled ? (*scope.holes)[filled++] : expand(operand, scope));
    if (is_filled) spend(parts_of(operands.back()), scope.place(expr.span));
  }
  return operands;
}

Expr Inliner::conditional(const Expr& expr, const Scope& scope) {
  std::vector<Expr> parts;
  const Expr& test = parts.emplace_back(expand(expr.operands[0], scope));
  if (is_decided(test)) {
    Expr arm = expand(expr.operands[test.value != 0 ? 1 : 2], scope);
    arm.is_chosen |= arm.kind == Expr::Bool || float_in(arm).has_value();
    return arm;
  }
  parts.push_back(expand(expr.operands[1], scope));
  parts.push_back(expand(expr.operands[2], scope));
  return copy(expr, scope, std::move(parts));
}

Expr Inliner::operation(const Expr& expr, const Scope& scope) {
  Expr result = copy(expr, scope, operands_of(expr, scope));
  if (const auto decided = decide(result)) {
    if (precedence_of(expr.text) == Compare) {
      for (const Expr& operand : result.operands) check_choice(operand, scope);
    }
    return chosen_bool(*decided, result.span);
  }
  result.is_chosen = expr.kind == Expr::Unary && result.operands[0].is_chosen;
  return result;
}

// An option that is compared with a misspelt name would otherwise just differ from it.
void Inliner::check_choice(const Expr& name, const Scope& scope) const {
  if (name.kind != Expr::Name || name.is_chosen || choices_.contains(name.text)) return;
  if (generics_.contains(name.text) || dtype_named(name.text) ||
      code_type_named(name.text) != nullptr)
    return;
  if (find_builtin(name.text) || find_function(*scope.library, name.text).function) return;
  fail_at(source_, name.span, fmt::format("no option can be `{}`", name.text),
          suggest(name.text, {choices_.begin(), choices_.end()},
                  "compare it with one of its choices, a function or a type"));
}

Expr Inliner::reduction(const Expr& expr, const Scope& scope) {
  const std::vector<Expr>& written = expr.operands;
  std::vector<Expr> parts(written.size());
  const bool has_rank = expr.text == "top";
  parts[Expr::Extent] = expand(written[Expr::Extent], scope);
  parts[Expr::Start] = expand(written[Expr::Start], scope);
  if (has_rank) parts[Expr::Rank] = expand(written[Expr::Rank], scope);

  Scope inner = scope.inner();
  const Identifier name{written[Expr::Variable].text, written[Expr::Variable].span};
  const Identifier variable = bind_index(name, inner);
  parts[Expr::Variable] = {Expr::Name, variable.text, variable.span};
  parts[Expr::Condition] = expand(written[Expr::Condition], inner);
  parts[Expr::Term] = expand(written[Expr::Term], inner);
  if (!has_rank) parts[Expr::SecondTerm] = expand(written[Expr::SecondTerm], inner);
  indices_.pop_back();
  return copy(expr, scope, std::move(parts));
}

Expr Inliner::read(const Expr& expr, const Scope& scope) {
  if (const Meaning* meaning = scope.find(expr.text)) return substitute(*meaning, expr, scope);
  Expr result = copy(expr, scope, operands_of(expr, scope));
  // The resolver will report it, even if inlining has put it under an index of that name.
  if (!scope.sees_kernel || !declared_.contains(expr.text)) result.home = scope.library;
  return result;
}

Expr Inliner::substitute(const Meaning& meaning, const Expr& use, const Scope& scope) {
  const Span span = scope.place(use.span);
  if (meaning.kind == Meaning::Function) {
    fail_at(source_, span, fmt::format("`{}` is a function, not a value", use.text),
            fmt::format("call it, as in {}(value)", use.text));
  }
  check_rank(source_, use, span, meaning.arity);
  std::vector<Expr> indices = operands_of(use, scope);
  if (meaning.kind == Meaning::Slice) {
    for (Expr& index : indices) index = shared("index", std::move(index)).value;
    Scope filled = meaning.scope->inner();
    filled.is_inlined = true;
    filled.holes = &indices;
    return expand(*meaning.slice, filled);
  }
  Expr result = meaning.value;
  if (!result.operands.empty()) spend(parts_of(result), span);
  if (result.kind == Expr::Name || result.is_chosen) result.span = span;
  if (meaning.kind == Meaning::Let) {
    indices.insert(indices.begin(), result.operands.begin(), result.operands.end());
    set_operands(result, std::move(indices));
  }
  return result;
}

// Calls.

Inliner::Target Inliner::target_of(const Expr& name, const Scope& scope) const {
  const Meaning* meaning = scope.find(name.text);
  if (meaning != nullptr && meaning->kind == Meaning::Function) return meaning->function;
  if (!scope.sees_kernel) return {name.text, scope.library};
  if (meaning != nullptr && meaning->value.kind == Expr::Name && meaning->value.is_chosen) {
    const Expr& option = meaning->value;
    const Library* home = option.home != nullptr ? option.home : scope.library;
    return {option.text, generics_.contains(option.text) ? nullptr : home};
  }
  if (generics_.contains(name.text)) return {name.text};
  const auto local = functions_.find(name.text);
  if (local == functions_.end()) return {name.text, scope.library};
  const Span text = local->second->text;
  if (name.span.offset < text.offset + text.length) {
    fail_at(source_, scope.place(name.span),
            fmt::format("`{}` isn't defined above this call", name.text),
            "functions are inlined, so there is no recursion: each calls only those above it");
  }
  return {name.text, scope.library, local->second};
}

Expr Inliner::call(const Expr& expr, const Scope& scope) {
  const Target target = target_of(expr, scope);
  if (target.local != nullptr) {
    Scope callee = kernel_.inner();
    return inline_call(*target.local, expr, scope, callee);
  }
  const Callee found = target.home != nullptr ? find_function(*target.home, target.name) : Callee{};
  if (found.function != nullptr && !is_left_to_lowering(found, *plain_.library)) {
    Scope callee{.library = found.library};
    if (found.library != plain_.library.get()) callee.call = scope.place(expr.span);
    return inline_call(*found.function, expr, scope, callee);
  }
  if (found.function == nullptr && target.home != nullptr && target.name == "given") {
    return given(expr, scope);
  }
  Expr result = copy(expr, scope, operands_of(expr, scope));
  result.text = target.name;
  result.home = target.home;
  return result;
}

Expr Inliner::given(const Expr& expr, const Scope& scope) {
  const Span span = scope.place(expr.span);
  check_arity(source_, expr, span, 1);
  const auto tensor = optional_.find(expr.operands[0].text);
  if (expr.operands[0].kind != Expr::Name || tensor == optional_.end()) {
    fail_at(source_, span, "`given` takes the name of an optional tensor",
            "declare one in the signature, as in optional bias: F[N]");
  }
  return chosen_bool(tensor->second, span);
}

Expr Inliner::inline_call(const FunctionSyntax& function, const Expr& expr, const Scope& caller,
                          Scope& callee) {
  has_changed_ = true;
  callee.is_inlined = true;
  const Span span = caller.place(expr.span);
  check_arity(source_, expr, span, function.parameters.size());
  const auto define = [&](const Identifier& name, Meaning meaning) {
    spend(1, span);
    if (!callee.names.emplace(name.text, std::move(meaning)).second) already_defined(name, callee);
  };
  for (size_t i = 0; i < function.parameters.size(); ++i) {
    const Formal& formal = function.parameters[i];
    define(formal.name, argument(formal, expr.operands[i], caller));
  }
  for (const LetSyntax& let : function.locals) define(let.name, local(let, callee));
  return expand(function.result, callee);
}

Inliner::Meaning Inliner::argument(const Formal& formal, const Expr& expr, const Scope& scope) {
  check_argument(source_, formal, expr, scope.place(expr.span));
  if (formal.kind == Formal::Scalar) return shared(formal.name.text, expand(expr, scope));
  if (formal.kind == Formal::Function) {
    return {.kind = Meaning::Function, .function = target_of(expr, scope)};
  }
  return {.kind = Meaning::Slice, .arity = formal.arity, .slice = &expr, .scope = &scope};
}

Inliner::Meaning Inliner::local(const LetSyntax& let, const Scope& scope) {
  if (let.parameters.empty()) return shared(let.name.text, expand(let.body, scope));
  Scope inner = scope.inner();
  std::vector<Identifier> own;
  own.reserve(let.parameters.size());
  for (const Identifier& name : let.parameters) own.push_back(bind_index(name, inner));
  Expr body = expand(let.body, inner);
  indices_.resize(indices_.size() - own.size());
  return {.kind = Meaning::Let,
          .value = name_in_kernel(let.name.text, std::move(own), std::move(body)),
          .arity = let.parameters.size()};
}

// A reduction is named too, for each copy of one would be computed by itself. A let of the kernel
// can't see what a block has named.
Inliner::Meaning Inliner::shared(const std::string& name, Expr value) {
  bool is_copied = in_signature_ || (parts_of(value) <= kLargestCopied && !reduces(value));
  for_each_part(value, [&](const Expr& part) {
    is_copied |= part.kind == Expr::Name && std::ranges::count(locals_, part.text) > 0;
  });
  return {.value = is_copied ? std::move(value) : name_in_kernel(name, {}, std::move(value))};
}

// Adds a let to the kernel, over the indices in scope that `value` uses and then over `indices`.
// Returns its element at the former.
Expr Inliner::name_in_kernel(const std::string& name, std::vector<Identifier> indices, Expr value) {
  const Span span = value.span;
  spend(indices_.size(), span);
  std::set<std::string_view> used;
  for_each_part(value, [&](const Expr& part) {
    if (part.kind == Expr::Name) used.insert(part.text);
  });
  LetSyntax let{{unused_name(name), span}};
  std::vector<Expr> outer;
  for (const std::string& index : indices_) {
    if (!used.contains(index)) continue;
    let.parameters.push_back({index, span});
    outer.push_back({Expr::Name, index, span});
  }
  std::ranges::move(indices, std::back_inserter(let.parameters));
  check_count(source_, let.parameters.size(), kMaxRank, span, "indices for one value");
  Expr element{let.parameters.empty() ? Expr::Name : Expr::Index, let.name.text, span};
  set_operands(element, std::move(outer));
  let.body = std::move(value);
  declared_.insert(let.name.text);
  plain_.lets.push_back(std::move(let));
  return element;
}

// Names.

// An inlined index keeps its name unless that means something else where it lands.
Identifier Inliner::bind_index(const Identifier& name, Scope& scope) {
  Identifier bound{name.text, scope.place(name.span)};
  if (!scope.is_inlined && kernel_.names.contains(name.text)) already_defined(name, scope);
  if (scope.is_inlined) {
    spend(indices_.size(), bound.span);
    if (declared_.contains(name.text) || std::ranges::count(indices_, name.text) > 0) {
      bound.text = unused_name(name.text);
    }
  }
  // The scope outlives `name`, but not this copy of its text.
  const std::string& key = *mentioned_.insert(name.text).first;
  scope.names[key] = {.value = {Expr::Name, bound.text, bound.span}};
  indices_.push_back(bound.text);
  return bound;
}

std::string Inliner::unused_name(const std::string& wish) {
  const std::string stem = wish.substr(0, kMaxNameLength / 2);
  std::string name = stem;
  for (int& suffix = suffixes_.try_emplace(stem, 1).first->second;
       !mentioned_.insert(name).second;) {
    name = fmt::format("{}_{}", stem, ++suffix);
  }
  return name;
}

void Inliner::spend(size_t parts, Span span) {
  expanded_ += static_cast<int>(parts);
  if (expanded_ <= kMaxExpansion) return;
  fail_at(source_, span,
          fmt::format("with their functions inlined, this source's kernels have more than {} parts",
                      kMaxExpansion),
          "name what is used twice with `let`, or split the source");
}

void Inliner::already_defined(const Identifier& name, const Scope& scope) const {
  fail_at(source_, scope.place(name.span), fmt::format("`{}` is already defined", name.text),
          "choose another name");
}

}  // namespace isobit::language
