#include "language/parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "isobit/tensor.h"
#include "language/builtins.h"
#include "language/lexer.h"
#include "language/limits.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// From the loosest to the tightest, as in Python.
enum Precedence : uint8_t {
  Or,
  And,
  Not,
  Compare,
  BitOr,
  BitXor,
  BitAnd,
  Shift,
  Sum,
  Product,
  Sign
};

constexpr std::pair<std::string_view, Precedence> kBinaryOperators[] = {
    {"or", Or},      {"and", And},    {"<", Compare},  {"<=", Compare}, {">", Compare},
    {">=", Compare}, {"==", Compare}, {"!=", Compare}, {"|", BitOr},    {"^", BitXor},
    {"&", BitAnd},   {"<<", Shift},   {">>", Shift},   {"+", Sum},      {"-", Sum},
    {"*", Product},  {"/", Product},  {"%", Product}};

std::optional<Precedence> precedence_of(const Token& token) {
  for (const auto& [text, precedence] : kBinaryOperators) {
    if (token.text == text) return precedence;
  }
  return std::nullopt;
}

constexpr std::string_view kKernelForm = "write kernel name<F>(x: F[N]) -> (y: F[N]) { ... }";
constexpr std::string_view kParameterForm = "write a parameter as name: dtype[sizes]";
constexpr std::string_view kFunctionForm =
    "write fn name(x) = value, or fn name(x) { let y = ... return value }";
constexpr std::string_view kStatementForm =
    "a kernel holds lets, as in let a[i] = ..., and stores, as in y[i] = ...";
constexpr std::string_view kIfForm = "write if condition then value else value";
constexpr std::string_view kReduceForm =
    "write sum(k: term), sum(k < N where condition: term), dot(k: a, b) or top(j, k: score)";

class Parser {
 public:
  explicit Parser(const Source& source) : source_(source), tokens_(tokenize(source)) {}

  FileSyntax file() {
    FileSyntax file;
    while (peek().kind != Token::End) {
      if (accept("fn")) {
        file.functions.push_back(function());
      } else if (accept("kernel")) {
        file.kernels.push_back(kernel());
      } else {
        expected("`kernel` or `fn`", kKernelForm);
      }
    }
    return file;
  }

 private:
  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    ++next_;
    return true;
  }

  [[noreturn]] void expected(std::string_view what, std::string_view remedy) const {
    const Token& token = peek();
    const std::string found =
        token.kind == Token::End
            ? "the end of the text"
            : fmt::format("{}`{}`", token.kind == Token::Keyword ? "the keyword " : "", token.text);
    fail_at(source_, token.span, fmt::format("expected {}, but found {}", what, found), remedy);
  }

  void expect(std::string_view text, std::string_view remedy) {
    if (!accept(text)) expected(fmt::format("`{}`", text), remedy);
  }

  Identifier identifier(std::string_view remedy) {
    if (peek().kind != Token::Name) expected("a name", remedy);
    const Token& token = tokens_[next_++];
    return {std::string(token.text), token.span};
  }

  // From `start` to the last token read.
  Span since(Span start) const {
    const Span last = tokens_[next_ - 1].span;
    return {start.offset, last.offset + last.length - start.offset};
  }

  // Items between commas, up to and including `close`.
  template <typename Item>
  void list(std::string_view close, const Item& item) {
    while (!accept(close)) {
      item();
      if (!accept(",") && peek().text != close) {
        expected(fmt::format("`,` or `{}`", close), "separate the items and close the list");
      }
    }
  }

  void check_count(size_t count, size_t limit, Span span, std::string_view things) const {
    if (count <= limit) return;
    fail_at(source_, span, fmt::format("{} {} are too many", count, things),
            fmt::format("the limit is {}", limit));
  }

  // Declarations.

  FunctionSyntax function() {
    FunctionSyntax function{identifier(kFunctionForm)};
    expect("(", kFunctionForm);
    list(")", [&] { function.parameters.push_back(identifier(kFunctionForm)); });
    const bool block = accept("{");
    while (block && accept("let")) {
      LetSyntax local{identifier(kFunctionForm)};
      expect("=", kFunctionForm);
      local.body = expression();
      function.locals.push_back(std::move(local));
      accept(";");
    }
    expect(block ? "return" : "=", kFunctionForm);
    function.result = expression();
    accept(";");
    if (block) expect("}", kFunctionForm);
    return function;
  }

  KernelSyntax kernel() {
    KernelSyntax kernel{identifier(kKernelForm)};
    dyn_names_ = &kernel.dyn_names;
    if (accept("<")) list(">", [&] { kernel.generics.push_back(size_name()); });
    expect("(", kKernelForm);
    list(")", [&] {
      kernel.parameters.push_back(parameter(accept("inout") ? Role::InOut : Role::Input));
    });
    if (accept("->")) {
      expect("(", kKernelForm);
      list(")", [&] { kernel.parameters.push_back(parameter(Role::Output)); });
    }
    check_count(kernel.parameters.size(), kMaxParameters, kernel.name.span, "parameters");
    for (bool more = accept("requires"); more; more = accept(",") || accept("requires")) {
      kernel.requirements.push_back(expression());
    }
    kernel.declaration = since(kernel.name.span);
    dyn_names_ = nullptr;

    expect("{", kKernelForm);
    while (!accept("}")) statement(kernel);
    return kernel;
  }

  Identifier size_name() {
    const bool dyn = peek().text == "dyn";
    if (dyn && dyn_names_ == nullptr) {
      fail_at(source_, peek().span, "`dyn` belongs in a kernel's signature", "remove it here");
    }
    accept("dyn");
    Identifier name = identifier(dyn ? "write `dyn` just before a size's name" : kKernelForm);
    if (dyn) dyn_names_->push_back(name);
    return name;
  }

  ParameterSyntax parameter(Role role) {
    ParameterSyntax parameter{identifier(kParameterForm), role};
    expect(":", kParameterForm);
    parameter.type = identifier(kParameterForm);
    if (accept("[")) parameter.shape = expressions("]");
    check_count(parameter.shape.size(), kMaxRank, parameter.name.span, "axes");
    return parameter;
  }

  void statement(KernelSyntax& kernel) {
    if (accept("let")) {
      LetSyntax let{identifier(kStatementForm)};
      if (accept("[")) list("]", [&] { let.parameters.push_back(identifier(kStatementForm)); });
      check_count(let.parameters.size(), kMaxRank, let.name.span, "axes");
      expect("=", kStatementForm);
      let.body = expression();
      kernel.lets.push_back(std::move(let));
    } else {
      if (peek().kind != Token::Name) expected("a let, a store or `}`", kStatementForm);
      const Identifier name = identifier(kStatementForm);
      StoreSyntax store{.lets_above = kernel.lets.size()};
      store.target =
          node(Expr::Index, name.text, name.span, accept("[") ? expressions("]") : operands());
      expect("=", kStatementForm);
      store.value = expression();
      if (accept("where")) store.condition = expression();
      kernel.stores.push_back(std::move(store));
    }
    accept(";");
  }

  // Expressions.

  template <typename... Exprs>
  static std::vector<Expr> operands(Exprs... exprs) {
    std::vector<Expr> result;
    (result.push_back(std::move(exprs)), ...);
    return result;
  }

  void check_nesting(int depth, Span span) const {
    if (depth <= kMaxNesting) return;
    fail_at(source_, span, fmt::format("this expression nests more than {} deep", kMaxNesting),
            "name its parts with `let`, or write a long chain as a reduction");
  }

  Expr node(Expr::Kind kind, std::string_view text, Span start, std::vector<Expr> parts) const {
    Expr expr{kind, std::string(text), since(start), std::move(parts)};
    for (const Expr& operand : expr.operands) expr.depth = std::max(expr.depth, operand.depth + 1);
    check_nesting(expr.depth, tokens_[next_ - 1].span);
    return expr;
  }

  std::vector<Expr> expressions(std::string_view close) {
    std::vector<Expr> items;
    list(close, [&] { items.push_back(expression()); });
    return items;
  }

  // An expression whose operators bind at least as tightly as `loosest`.
  Expr expression(int loosest = Or) {
    const Span start = peek().span;
    check_nesting(++nesting_, start);
    Expr left = operand();
    std::optional<Precedence> previous;
    for (auto level = precedence_of(peek()); level && *level >= loosest;
         level = precedence_of(peek())) {
      const Token& symbol = tokens_[next_++];
      if (level == Compare && previous == Compare) {
        fail_at(source_, symbol.span, "comparisons don't chain", "write a <= b and b < c");
      }
      left =
          node(Expr::Binary, symbol.text, start, operands(std::move(left), expression(*level + 1)));
      previous = level;
    }
    --nesting_;
    return left;
  }

  Expr operand() {
    const Token& token = peek();
    if (token.kind == Token::Name || token.text == "dyn") return named();
    if (token.kind == Token::Integer) return literal(Expr::Integer, token.value);
    if (token.kind == Token::Float) return literal(Expr::Float, token.value);
    if (token.text == "true" || token.text == "false") {
      return literal(Expr::Bool, token.text == "true");
    }
    if (accept("not") || accept("-") || accept("~")) {
      return node(Expr::Unary, token.text, token.span,
                  operands(expression(token.text == "not" ? Not : Sign)));
    }
    if (accept("if")) return conditional(token.span);
    if (!accept("(")) expected("a value", "write a number, a name, an element or a call");
    Expr inner = expression();
    expect(")", "close the bracket");
    return inner;
  }

  Expr literal(Expr::Kind kind, int64_t value) {
    return {.kind = kind, .span = tokens_[next_++].span, .value = value};
  }

  Expr conditional(Span start) {
    std::vector<Expr> parts = operands(expression());
    expect("then", kIfForm);
    parts.push_back(expression());
    expect("else", kIfForm);
    parts.push_back(expression());
    return node(Expr::If, "if", start, std::move(parts));
  }

  Expr named() {
    const Identifier name = size_name();
    if (accept("[")) return node(Expr::Index, name.text, name.span, expressions("]"));
    if (!accept("(")) return {Expr::Name, name.text, name.span};
    if (starts_reduction(name.text)) return reduction(name);
    return node(Expr::Call, name.text, name.span, expressions(")"));
  }

  // `max` and `min` are also functions of two values.
  bool starts_reduction(std::string_view name) const {
    if (name != "max" && name != "min") return names_reduction(name);
    const std::string_view after = peek(1).text;
    return peek().kind == Token::Name && (after == ":" || after == "<" || after == "where");
  }

  Expr reduction(const Identifier& name) {
    std::vector<Expr> parts(Expr::SecondTerm + 1);
    if (name.text == "top") {
      parts[Expr::Rank] = expression();
      expect(",", kReduceForm);
    }
    const Identifier variable = identifier(kReduceForm);
    parts[Expr::Variable] = {Expr::Name, variable.text, variable.span};
    if (accept("<")) parts[Expr::Extent] = expression(BitOr);
    if (accept("where")) parts[Expr::Condition] = expression();
    expect(":", kReduceForm);
    parts[Expr::Term] = expression();
    if (name.text == "dot" || (name.text == "fold" && peek().text == ",")) {
      expect(",", kReduceForm);
      parts[Expr::SecondTerm] = expression();
    }
    expect(")", kReduceForm);
    return node(Expr::Reduce, name.text, name.span, std::move(parts));
  }

  const Source& source_;
  std::vector<Token> tokens_;
  size_t next_ = 0;
  int nesting_ = 0;
  std::vector<Identifier>* dyn_names_ = nullptr;  // Set while a signature is being read.
};

}  // namespace

FileSyntax parse_file(const Source& source) { return Parser(source).file(); }

}  // namespace isobit::language
